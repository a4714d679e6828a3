from ..base import *

# Written by llm-quant search. The assignment int8 takes an estimated 0.76 of the baseline's matmul
# time on B200. On 3 new seeds its gap is -0.0000 (-0.0001 to +0.0001), within 0.5 nats, at 1 tokens a
# parameter.
quantization = {
    "decoder": "int8",
}
