"""UCX and NIXL over Soft-RoCE, in a virtual machine that `make test-rdma` boots."""
