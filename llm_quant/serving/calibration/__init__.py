"""Choose each matrix's codes and scales from text, so that the rounded model predicts as the original does.

`importance` measures how much each token matters to each layer. `layers` then takes the layers in turn,
and has `gptq` round each. `samples` lets the model write text of its own to do this on.
"""

from llm_quant.serving.calibration.layers import calibrate, calibration_steps
from llm_quant.serving.calibration.samples import own_samples

__all__ = ["calibrate", "calibration_steps", "own_samples"]
