from config import *  # noqa: F403

quantization = "fp8_delayed"
quantization_schedule = {6: "int8"}
LR_DECAY = "wsd"
