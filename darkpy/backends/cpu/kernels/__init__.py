"""Single-threaded kernels on channels-last arrays. The planner cuts their work into tasks."""
