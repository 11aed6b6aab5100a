# make host-bench           set up, build, and time the host back end beside Open MPI

.PHONY: host-bench
host-bench: ready
	@scripts/setup --packages libopenmpi-dev openmpi-bin
	mpicc -O2 -Wall -Wextra -Iinclude -o "$(BUILD)/versus_mpi" tests/bench/versus_mpi.c \
	    "$(BUILD)/lib/librccl.so.1" "-Wl,-rpath,$(abspath $(BUILD))/lib"
	OXCCL_BACKEND=host NCCL_SOCKET_IFNAME=lo mpirun --allow-run-as-root -np 2 --use-hwthread-cpus \
	    --bind-to hwthread --mca pml ob1 --mca btl self,vader "$(BUILD)/versus_mpi"
