add_executable(mlctl-swarm swarm.cc)
target_link_libraries(mlctl-swarm PRIVATE mlctl_core)
