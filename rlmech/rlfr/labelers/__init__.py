"""Ground-truth labels for claims and interventions, from a fact table, a judge model or annotations."""
