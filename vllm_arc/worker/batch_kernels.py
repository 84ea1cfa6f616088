from vllm_arc.ops.row_launch import launch_groups, launch_per_request  # noqa: F401
