"""The benchmarks and their peers. Each suite is a module with `cases(chosen shapes)` and `setup(case)`."""
