"""Every span, attribute and metric name. Users' queries depend on them: add, never rename."""

SCOPE = "otel_train"
"""The instrumentation scope of our spans and metrics, and the name of our logger."""
STEPS_SCOPE = "otel_train.steps"
"""The scope and the name of the spans that carry the table of steps."""
STEPS_SERVICE = "/steps"
"""This suffix of their `service.name` keeps those spans out of a search for the job's traces."""

# Spans
TRAINING_LOOP = "training_loop"
VALIDATION_LOOP = "validation_loop"
ITERATION = "iteration"
DATALOADING = "dataloading"
FORWARD = "forward"
BACKWARD = "backward"
GRADIENT_SYNC = "gradient_sync"
OPTIMIZER_STEP = "optimizer_step"
OPTIMIZER_INIT = "optimizer_init"
GRAPH_REPLAY = "graph_replay"
ROLLOUT = "rollout"
COLLECTIVE = "collective"
COMPILE = "compile"
GC = "gc"
CHECKPOINT_SAVE = "checkpoint_save"
CHECKPOINT_WRITE = "checkpoint_write"
CHECKPOINT_LOAD = "checkpoint_load"
HANG = "hang"
FAILURE = "failure"

OTHER = "other"
"""No span: the part of an iteration that none of its phases covers."""
BETWEEN = "between_iterations"
"""No span: the time before an iteration that is neither a pause nor a wait."""


# Events
WINDOW_EVENT = "training_iterations"

# Resource attributes
SERVICE_NAME = "service.name"
SERVICE_INSTANCE_ID = "service.instance.id"
HOST_NAME = "host.name"
PROCESS_PID = "process.pid"
PROCESS_START = "train.process.start_time"
RUN_ID = "train.run.id"
LAUNCH_ID = "train.launch.id"
RANK = "train.rank"
LOCAL_RANK = "train.local_rank"
WORLD_SIZE = "train.world_size"
REPLICA = "train.replica"
PIPELINE_STAGE = "train.pipeline_stage"
LAYOUT_KNOWN = "train.layout_known"
MISSING_HOOKS = "train.missing_hooks"
DEVICE = "train.device"
TRACE_EVERY = "train.trace_every"
SKIP_FIRST_STEPS = "train.skip_first_steps"
FIRST_STEP = "train.first_step"
FIRST_STEP_SOURCE = "train.first_step_source"
FLOPS_PER_TOKEN = "train.flops_per_token"
PEAK_TFLOPS = "train.peak_tflops"
GPU_INDEX = "gpu.index"
GPU_UUID = "gpu.uuid"
GPU_NAME = "gpu.name"
GPU_MEMORY_TOTAL = "gpu.memory.total"
CPU_MODEL = "host.cpu.model.name"
PYTHON_VERSION = "process.runtime.version"
GIT_COMMIT = "vcs.ref.head.revision"
VERSION_PREFIX = "train.version."
VERSIONED = ("torch", "accelerate", "deepspeed", "keras", "lightning", "ray", "transformers", "trl")
"""The packages whose versions are recorded, if the job has imported them."""
WANDB_RUN_ID = "wandb.run.id"
WANDB_RUN_URL = "wandb.run.url"

# Span attributes
LOGGED_PREFIX = "train."
STEP = "train.step"
MODE = "train.mode"
EPOCH = "train.epoch"
BATCH = "train.batch"
MICROBATCH = "train.microbatch"
LOSS = "train.loss"
TOKENS = "train.tokens"
SAMPLES = "train.samples"
DATASET = "train.dataset"
ITERATIONS = "train.iterations"
CONTINUED = "train.continued"
SKIPPED = "train.skipped"
WAIT = "train.wait"
BETWEEN_CALLS = "train.between_calls"
COLLECTIVE_OP = "train.collective.op"
HOST_DURATION = "train.host_duration"
UNTIMED = "train.untimed"
HIDDEN_WAITS = "train.hidden_waits"
INTERRUPTED = "train.interrupted"
CHECKPOINT_PATH = "train.checkpoint.path"
CHECKPOINT_MODE = "train.checkpoint.mode"
CHECKPOINT_BYTES = "train.checkpoint.bytes"
CHECKPOINT_INTERVAL = "train.checkpoint.interval"
GPU_MEMORY_PEAK = "gpu.memory.peak"
GPU_TEMPERATURE = "gpu.temperature"
GPU_THROTTLED = "gpu.throttled"
GPU_UTILIZATION = "gpu.utilization"
HANG_PHASE = "train.hang.phase"
HANG_COLLECTIVES = "train.hang.collectives"
HANG_STACK = "train.hang.stack"
HANG_WORKER_STACK = "train.hang.worker_stack"
HANG_OPERATION = "train.hang.operation"
HANG_POSITION = "train.hang.position"
HANG_CODE = "train.hang.code"
HANG_REACHED_STORE = "train.hang.reached_store"
STEPS_COLUMNS = "train.steps.columns"
STEPS_FIRST_ROW = "train.steps.first_row"
STEPS_DATA = "train.steps.data"
STEPS_NOTES = "train.steps.notes"
STEPS_STATE = "train.steps.state"
STEPS_WRITTEN = "train.steps.written"
STEPS_PROCESS = "train.steps.process"
STEPS_STARTUP = "train.steps.startup"

# Readings of the host. Each is a column of the table of steps, an OTLP metric with this unit, and,
# as `host/<name>_mean` and `_max`, two keys in wandb.
HOST_MEMORY = "train.host.memory"
HOST_WORKERS_MEMORY = "train.host.workers_memory"
HOST_MEMORY_FREE = "train.host.memory_free"
HOST_CPU = "train.host.cpu"
HOST_CPU_WAIT = "train.host.cpu_wait"
HOST_WORKERS_WAIT = "train.host.workers_wait"
HOST_THREADS = "train.host.threads"
HOST_WORKERS = "train.host.workers"
HOST_CORES = "train.host.cores"
HOST_READINGS = {
    HOST_MEMORY: "By",
    HOST_WORKERS_MEMORY: "By",
    HOST_MEMORY_FREE: "By",
    HOST_CPU: "{core}",
    HOST_CPU_WAIT: "1",
    HOST_WORKERS_WAIT: "1",
    HOST_THREADS: "{thread}",
    HOST_WORKERS: "{process}",
    HOST_CORES: "{core}",
}

THROTTLE_FAULTS = ("power_brake", "thermal", "hardware")
THROTTLE_REASONS = ("power", *THROTTLE_FAULTS)
"""The first is the software power cap, at which a busy GPU is meant to run."""

# Values of FIRST_STEP_SOURCE
GIVEN, FROM_OPTIMIZER, FROM_ZERO = "given", "optimizer", "none"

# The status message of an interrupted span, after each of the two signals
SIGTERM, CTRL_C = "SIGTERM", "KeyboardInterrupt"

# Values of MODE
TRAIN = "train"
VALIDATION = "validation"

# OTLP metrics, and the attributes of their points
METRIC_PHASE_TIME = "train.phase.time"
METRIC_HIDDEN_WAITS = "train.phase.hidden_waits"
METRIC_ITERATION_DURATION = "train.iteration.duration"
METRIC_STEP = "train.step"
METRIC_RUNNING = "train.running"
METRIC_HUNG = "train.hung"
METRIC_LOSS = "train.loss"
METRIC_TOKENS = "train.tokens"
METRIC_SAMPLES = "train.samples"
METRIC_CHECKPOINT_DURATION = "train.checkpoint.duration"
METRIC_CHECKPOINT_SIZE = "train.checkpoint.size"
METRIC_GOODPUT = "train.goodput"
METRIC_STRAGGLER_RANK = "train.straggler.rank"
METRIC_STRAGGLER_COST = "train.straggler.cost"
METRIC_CULPRIT = "train.hang.culprit"
METRIC_FINDING = "train.finding"
METRIC_DROPPED = "otel_train.spans.dropped"
METRIC_BACKLOG = "otel_train.spans.backlog"
METRIC_GPU_TEMPERATURE = "hw.temperature"
METRIC_GPU_UTILIZATION = "hw.gpu.utilization"
METRIC_GPU_POWER = "hw.power"
METRIC_GPU_MEMORY = "hw.gpu.memory.usage"
METRIC_GPU_THROTTLED = "train.gpu.throttled"
PHASE = "train.phase"
CULPRIT_RANK = "train.culprit.rank"
CULPRIT_HOST = "train.culprit.host"
CULPRIT_KIND = "train.culprit.kind"
FINDING_KIND = "train.finding.kind"
THROTTLE_REASON = "train.gpu.throttle_reason"
HW_ID = "hw.id"
HW_TYPE = "hw.type"
