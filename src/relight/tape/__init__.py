"""Recording a block's torch calls and replaying them. Knows nothing of models or budgets."""
