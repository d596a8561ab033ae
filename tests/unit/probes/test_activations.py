import torch

from rlmech.probes import ActivationStore


def test_activation_store_opens_file_larger_than_memory(tmp_path):
    token_count = 2**28  # 512 GiB, in a sparse file
    ActivationStore.write(tmp_path, [torch.ones(3, 2, 512)])
    (tmp_path / "index.json").write_text(f'{{"ends": [0, 3, {token_count}], "shape": [2, 512]}}')
    with (tmp_path / "states.bin").open("r+b") as file:
        file.truncate(token_count * 2 * 512 * 2)

    assert torch.equal(ActivationStore(tmp_path)[0], torch.ones(3, 2, 512, dtype=torch.bfloat16))
    (tmp_path / "states.bin").unlink()
