"""Lines composed from each tool's format strings, with the values that were put into them."""

# ruff: noqa: E501 (a log's lines are long)

GIB, MIB = 2**30, 2**20
SKIPPED = " number of skipped iterations:   0 | number of nan iterations:   0 |"


def megatron(step, loss, ms=250.0, tflops=120.5):
    return (
        f" [2025-02-03 04:05:06] iteration {step:8d}/{500:8d} | consumed samples: {16 * step:12d} |"
        f" elapsed time per iteration (ms): {ms:.1f} | throughput per GPU (TFLOP/s/GPU): {tflops:.1f} |"
        f" learning rate: {3e-4:.6E} | decoupled learning rate: {9e-4:.6E} | global batch size: {16:5d} |"
        f" lm loss: {loss:.6E} | mtp_1 loss: {9:.6E} | z_loss: {8:.6E} | loss scale: 1.0 | grad norm: 0.750 |"
        f" params norm: 812.500 |{SKIPPED}"
    )


def torchtitan(step, loss, tps=6543):
    return (
        f"[titan] 2025-09-01 12:00:00,123 - root - INFO - step: {step:2}  loss: {loss:7.4f}  grad_norm:  1.2500  "
        f"memory:  7.50GiB(9.47%)  tps: {tps:,}  tflops: 1,203.25  mfu: 41.50%"
    )


def nanogpt(step, loss):
    return f"iter {step}: loss {loss:.4f}, time 41.25ms, mfu 8.50%"


def colossalai_bar(step, loss, phase="Train"):
    return (
        f"[Epoch 3 / {phase}]:  {step:2}%|█▌        | {step}/100 [00:09<00:51,  1.66it/s, loss={loss}, lr=7.5e-5, "
        "throughput=52.75 sample_per_sec, 9.125 Tflops]"
    )


MEGATRON = dict(step=30, step_time_s=0.25, tflops=120.5, lr=3e-4, loss=6.5, grad_norm=0.75)
TITAN = dict(
    step=7, grad_norm=1.25, peak_memory_bytes=7.5 * GIB, tokens_per_sec=6543, tflops=1203.25, mfu=41.5
)

RECORDS = [
    ("INFO     colossalai - colossalai - INFO: Step time: 12.500", dict(step_time_s=12.5)),
    ("Step Time : 2.50s GPU utilization: 410.5MODEL_TFLOP/s/GPU", dict(step_time_s=2.5, tflops=410.5)),
    (colossalai_bar(15, "1.25e+3"), dict(loss=1250, lr=7.5e-5, samples_per_sec=52.75, tflops=9.125)),
    (
        "[Train]:   5%| | 5/100 [00:01<00:19, 5it/s, loss=8, throughput=41.5]",
        dict(loss=8, samples_per_sec=41.5),
    ),
    ("Epoch [1/3]:  50%|██  | 2/4 [00:02<00:02, 1.0it/s, loss=0.693]", dict(loss=0.693)),
    ("[Epoch 0 / Train]:  9%| | 9/99 [00:01<00:10, 9it/s, loss=6.25, lr=2.5", dict(loss=6.25)),
    (
        "colossalai - root - INFO: [Epoch 12 / Train]: Loss = 4.125 | LR = 1e-05 | Throughput = 97.5",
        dict(loss=4.125, lr=1e-5, samples_per_sec=97.5),
    ),
    (
        "[Epoch 1 / Train]: Loss = inf | Step time = 0.500 s | Throughput = 1,024.000 samples/sec | TFLOPS = 3.500"
        " | Peak memory = 2.250 GB",
        dict(loss="inf", step_time_s=0.5, samples_per_sec=1024, tflops=3.5, peak_memory_bytes=2.25 * GIB),
    ),
    (
        "Before-train: GPU: allocated 10.0 MB, max allocated 12.5 MB, cached: 20.0 MB, max cached: 22.0 MB",
        dict(peak_memory_bytes=12.5 * MIB),
    ),
    (
        "[8/20] Loss:9.750, Step time: 1.500s, TFLOPS: 33.250, FWD time: 0.400s, BWD time: 0.900s",
        dict(step=8, loss=9.75, step_time_s=1.5, tflops=33.25),
    ),
    (
        "Throughput: 6.25 samples/sec, TFLOPS per GPU by Megatron: 190.50, TFLOPS per GPU: 175.25",
        dict(samples_per_sec=6.25, tflops=175.25),
    ),
    (
        "[Epoch 1 / Train]: Loss = 3.500 | Throughput = 8192.000 tokens/sec (8.000 samples/sec)",
        dict(loss=3.5, tokens_per_sec=8192, samples_per_sec=8),
    ),
    (
        "Train 512 samples, throughput: 31.5 samples/s, TFLOPS per GPU: 12.25",
        dict(samples_per_sec=31.5, tflops=12.25),
    ),
    ("Max device memory usage: 512.00 MB", dict(peak_memory_bytes=512 * MIB)),
    ("Rank 0: peak memory usage = 3.5 GB.", dict(peak_memory_bytes=3.5 * GIB)),
    ("Loss = 4.5 | LR = 0.002", dict(loss=4.5, lr=0.002)),
    ("Step: 3/9 [00:03<00:06,  1.00s/it, loss=4.5, lr=0.002]", dict(loss=4.5, lr=0.002)),
    ("Median TFLOPS is 61.500", dict(tflops=61.5)),
    (megatron(30, 6.5), MEGATRON),
    (megatron(30, float("nan")), {**MEGATRON, "loss": "nan"}),
    (megatron(30, 6.5).partition("00E+00 | mtp")[0], dict(step=30, step_time_s=0.25, tflops=120.5, lr=3e-4)),
    (
        " iteration      100/    2000 | elapsed time per iteration (ms): 310.5 | learning rate 1.500E-04 |"
        " lm loss 7.250000E+00 | nsp loss 6.900000E-01 | loss scale 65536.0 |",
        dict(step=100, step_time_s=0.3105, lr=1.5e-4, loss=7.25),
    ),
    (
        "[Rank 3] (after 20 iterations) memory (MB) | allocated: 100.0 | max allocated: 300.25 | reserved: 400.0"
        " | max reserved: 500.0",
        dict(step=20, peak_memory_bytes=300.25 * MIB),
    ),
    (
        " iteration        5/     900 | consumed samples:          160 | consumed tokens:       327680 | elapsed"
        " time per iteration (s): 2.50 | learning rate: 2.000E-06 | global batch size:    32 | lm loss:"
        f" 1.050000E+01 | moe loss: 7.000000E-02 | grad norm: inf | actual seqlen:  2048 |{SKIPPED} samples per"
        " second: 12.800 | tokens per gpu per second (tgs): 3276.800 | TFLOPs: 44.25 |",
        dict(step=5, step_time_s=2.5, lr=2e-6, loss=10.5, grad_norm="inf", samples_per_sec=12.8)
        | dict(tokens_per_sec=3276.8, tflops=44.25),
    ),
    *(
        (
            " samples/sec: 640.500 | iteration     2000/  143000 | elapsed time per iteration (ms): 1598.7 |"
            f" learning rate: 6.000E-04 | approx flops per GPU: {flops} | MFU: 30.25% | HFU: 40.50% |"
            f" lm_loss: 3.375000E+00 |{SKIPPED}",
            dict(
                step=2000,
                samples_per_sec=640.5,
                step_time_s=1.5987,
                lr=6e-4,
                tflops=tflops,
                mfu=30.25,
                loss=3.375,
            ),
        )
        for flops, tflops in (("94.4TFLOPS", 94.4), ("1.2PFLOPS", 1200), ("350.0MFLOPS", 0.00035))
    ),
    (
        "[INFO] [timer.py:157:stop] 2/150, SamplesPerSec=24.5",
        dict(step=150, samples_per_sec=24.5),
    ),
    (
        "epoch=1/micro_step=80/global_step=20, RunningAvgSamplesPerSec=30.5, CurrSamplesPerSec=31.25,"
        " MemAllocated=1.5GB, MaxMemAllocated=4.25GB",
        dict(step=20, samples_per_sec=31.25, peak_memory_bytes=4.25 * GIB),
    ),
    (
        "0/2, SamplesPerSec=-inf, MemAllocated=0.5GB, MaxMemAllocated=1.0GB",
        dict(step=2, peak_memory_bytes=GIB),
    ),
    (
        "[Rank 0] step=60, skipped=1, lr=[0.0002, 0.0002], mom=[(0.9, 0.95), (0.9, 0.95)]",
        dict(step=60, lr=2e-4),
    ),
    ("step=60, skipped=0, lr=[np.float64(3e-05)], mom=[[0.9, 0.95]]", dict(step=60, lr=3e-5)),
    (
        "steps: 70 loss: 2.8750 moe_loss: 0.0100 iter time (s): 0.640 samples/sec: 50.000",
        dict(step=70, loss=2.875, step_time_s=0.64, samples_per_sec=50),
    ),
    (
        "steps: 80 loss: nan iter time (s): 0.640 samples/sec: 50.000",
        dict(step=80, loss="nan", step_time_s=0.64, samples_per_sec=50),
    ),
    (
        " 12%|█▏  | 60/500 [00:30<03:40,  2.00it/s]"
        + str(
            {"loss": 3.0625, "grad_norm": float("nan"), "learning_rate": 0.0, "aux_loss": 1.0, "epoch": 0.5}
        ),
        dict(loss=3.0625, grad_norm="nan", lr=0),
    ),
    (
        "{'loss': -0.25, 'grad_norm': tensor(1.5000, device='cuda:0'), 'learning_rate': 1e-06, 'epoch': 1.0}",
        dict(loss=-0.25, grad_norm=1.5, lr=1e-6),
    ),
    (
        "{'loss': '2.5', 'grad_norm': 'None', 'train_runtime': '9', 'train_tokens_per_second': '2.048e+04'}",
        dict(loss=2.5, tokens_per_sec=20480),
    ),
    ('{"epoch": 0.1, "loss": 4.5, "learning_rate": 5e-05}', dict(loss=4.5, lr=5e-5)),
    (
        "{'train_runtime': 80.0, 'train_samples_per_second': 12.5, 'train_steps_per_second': 1.5,"
        " 'train_loss': 3.75, 'epoch': 3.0}",
        dict(samples_per_sec=12.5, loss=3.75),
    ),
    (torchtitan(7, 8.125), {**TITAN, "loss": 8.125}),
    (torchtitan(7, -1), TITAN),
    (
        "step: 1000  loss: 12.2500  memory: 40.00GiB(50.54%)  wps: 2,900  mfu: 54.25%",
        dict(step=1000, loss=12.25, peak_memory_bytes=40 * GIB, tokens_per_sec=2900, mfu=54.25),
    ),
    (nanogpt(250, 1.875), dict(step=250, loss=1.875, step_time_s=0.04125, mfu=8.5)),
    ("iter 1: loss 9.5000, time 120.00ms, mfu -100.00%", dict(step=1, loss=9.5, step_time_s=0.12)),
    ("time per iteration: 135.5000ms, MFU: 37.25%", dict(step_time_s=0.1355, mfu=37.25)),
]

VALIDATIONS = [
    ("[Epoch 2 / Test]: Accuracy = 0.5 | Loss = 5.25 | Throughput = 700 | Peak memory = 1 GB", {}),
    (
        " validation loss at iteration 40 | lm loss value: 5.250000E+00 | lm loss PPL: 1.9E+02 | ",
        dict(step=40),
    ),
    (" validation loss at iteration 40 on validation set | lm loss value: 5.250000E+00 |", dict(step=40)),
    (" validation loss at the end of training for val data | lm loss value: 5.250000E+00 |", {}),
    (
        " validation results at iteration 40 | lm_loss value: 5.250000E+00 | lm_loss_ppl value: 1.9E+02",
        dict(step=40),
    ),
    ("{'eval_loss': 5.25, 'eval_runtime': 2.0, 'eval_samples_per_second': 99.0, 'epoch': 1.0}", {}),
    ("validate step: 40  loss:  5.2500  memory:  3.00GiB(3.79%)  tps: 31,000", dict(step=40)),
]

NOTHING = [
    "Generate 512 samples, throughput: 90.5 samples/s, TFLOPS per GPU: 40.25",
    colossalai_bar(15, 4.5, "Test"),
    "Evaluation:  50%|██  | 1/2 [00:01<00:01, 1it/s, loss=3, throughput=60 sample_per_sec]",
    "Eval Epoch 2:  50%|██  | 1/2 [00:01<00:01, 1it/s, loss=3]",
    "[Epoch 0 / Train]: Train-step: last = 0.25 s, mean = 0.3 s | #steps/epoch = 40",
    "[2/10] Forward GPU memory usage: 900.00 MB, CPU memory usage: 4000.00 MB",
    "Booster init max CPU memory: 7000.00 MB",
    "{'BATCH_SIZE': 4, 'loss': {'type': 'GPTLMLoss'}, 'optimizer': {'lr': 0.00015}}",
    " validation loss at iteration 40 on test set | lm loss value: 5.250000E+00 |",
    " validation loss at the end of training for test data | lm loss value: 5.250000E+00 |",
    " test results at the end of training for test data | lm_loss value: 5.250000E+00 |",
    "  lr .............................................. 0.00015",
    "  loss_scale_window ............................... 1000",
    "> learning rate decay style: cosine",
    "saving checkpoint at iteration     500 to checkpoints/gpt",
    "Evaluating iter 10/100",
    "time (ms) | forward-compute: 50.25 | backward-compute: 100.50 | optimizer: 9.00",
    "Theoretical memory footprints: weight and optimizer=4000.00 MB",
    '    "optimizer": {"type": "Adam", "params": {"lr": 0.0006}}, "loss_scale": 0, "steps_per_print": 10,',
    "[INFO] [config.py:1000:print]   optimizer_params ............. {'lr': 0.0006, 'betas': [0.9, 0.95]}",
    "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768",
    "learning_rate=0.0001,",
    "Namespace(plugin=zero, loss=2, lr=0.001)",
    "Loss = 4.5 | Accuracy = 0.5",
    "Accuracy = 0.5 | Loss = 4.5 | Throughput = 700",
    "{'loss': 'mse', 'learning_rate': 0.001}",
    "{'model': 'gpt', 'loss': 'nll', 'learning_rate': 0.001}",
    "{'learning_rate': 0.0001, 'max_grad_norm': 1.0}",
    "{'test_loss': 2.0, 'test_samples_per_second': 40.0}",
    "Namespace(lr=0.001, loss=2, throughput=5)",
    "Peak FLOPS used for computing MFU: 9.890e+14",
    "CUDA memory usage for model: 3.75GiB(4.74%)",
    "val step: 10  loss: 2.5",
    "Overriding: learning_rate = 0.001",
    "learning_rate = 1e-3 # lr: 0.1, loss: 2",
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 40.00 GiB total capacity; 38.00 GiB already allocated)",
]
