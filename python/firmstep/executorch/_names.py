"""The methods of a training program. The `__et_` ones are ExecuTorch's own convention."""

TRAIN = "forward"
FIRST_GRADIENT = f"__et_training_gradients_index_{TRAIN}"
FIRST_PARAMETER = f"__et_training_parameters_index_{TRAIN}"
PARAMETER_NAMES = f"__et_training_fqn_{TRAIN}"

EVALUATE = "firmstep_evaluate"
BUFFER_NAMES = "firmstep_buffer_names"
