import json
from pathlib import Path

import pytest

from rlmech.errors import UserError
from rlmech.models.loading import load_model
from tests.helpers.tiny_models import save_model


@pytest.mark.parametrize("is_known_model_type", [True, False])
def test_load_model_does_not_execute_remote_code(tmp_path, is_known_model_type):
    model_directory = Path(save_model(tmp_path / "model"))
    (model_directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B", "AutoTokenizer": ["custom.C", "custom.C"]}
    for path in (model_directory / "config.json", model_directory / "tokenizer_config.json"):
        changes = {"auto_map": classes} | ({} if is_known_model_type else {"model_type": "custom"})
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    if is_known_model_type:
        assert type(load_model(str(model_directory))[0]).__module__.startswith("transformers.models.")
    else:
        with pytest.raises(UserError, match="Cannot load the model"):
            load_model(str(model_directory))
    assert not (tmp_path / "ran").exists()
