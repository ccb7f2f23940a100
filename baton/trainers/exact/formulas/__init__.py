"""The formulas in torch from which the backward passes take their gradients."""
