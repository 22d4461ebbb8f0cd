add_executable(mlctl-worker
  agent/agent.cc
  agent/main.cc
  agent/session.cc)
target_link_libraries(mlctl-worker PRIVATE mlctl_core CLI11::CLI11)

add_library(mlctl_executor STATIC
  executor/blob_cache.cc
  executor/dataset.cc
  executor/task_runner.cc
  graph/arguments.cc
  graph/autocast.cc
  graph/builtins.cc
  graph/convolution.cc
  graph/interpreter.cc
  graph/strides.cc)
target_link_libraries(mlctl_executor PUBLIC mlctl_tensors)

add_executable(mlctl-executor executor/main.cc)
target_link_libraries(mlctl-executor PRIVATE mlctl_executor)

install(TARGETS mlctl-worker mlctl-executor)
