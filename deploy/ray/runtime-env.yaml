# For `ray job submit --runtime-env`, run from the repository's root. It ships this code to each
# node, which must have the dependencies already: pip install ".[all]"
working_dir: .
excludes: [/benchmarks, /docs, /tests]
env_vars:
  # `ray job stop` would kill the router after 3 s, and streams have 25 s to finish.
  RAY_JOB_STOP_WAIT_TIME_S: "35"
