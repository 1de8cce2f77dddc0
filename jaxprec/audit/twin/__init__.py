"""Running a program op by op beside its FP32 twin, and tracing each error to where it was born."""
