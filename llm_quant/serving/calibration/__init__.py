"""Choose each matrix's codes and scales from text, so that the rounded model predicts as the original does.

`importance` measures which errors the predictions feel. `layers` then takes the layers in turn, `fit` sets
each one's problem, and `gptq` solves it. `samples` lets the model write text of its own to do this on.
"""

from llm_quant.serving.calibration.layers import calibrate, calibration_steps
from llm_quant.serving.calibration.samples import own_samples

__all__ = ["calibrate", "calibration_steps", "own_samples"]
