# The targets that test the native core with clang's tools. The Makefile includes this.
CLANG ?= clang++-16
OUT := build/native
SEED ?= 1

.PHONY: test-native test-sanitizers test-address test-thread fuzz simulate

# Turns off address randomization, so that a seeded run repeats exactly. It is empty in containers
# that forbid this.
SAME_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

test-native: .venv/dev  ## All of the below, two at a time
	$(MAKE) -j2 --output-sync test-sanitizers simulate fuzz

test-sanitizers: test-address test-thread

test-address test-thread: test-%: .venv/dev  ## ARGS goes to pytest, in place of the listed tests
	CLANG=$(CLANG) $(SAME_ADDRESSES) tests/native/sanitize $* $(ARGS)

simulate: RUNS ?= 600
simulate: $(OUT)/simulation  ## RUNS seeds, from SEED on; a single one is traced
	$(SAME_ADDRESSES) $< $(SEED) $(RUNS)

# The fuzzer starts afresh from the seeds, unless CORPUS names a folder in which to keep its inputs.
# It checks for leaks only at exit, because a check after each input would take most of the time.
fuzz: RUNS ?= 30000
fuzz: $(OUT)/fuzz  ## ARGS goes to libFuzzer
	rm -rf $(OUT)/corpus
	$(SAME_ADDRESSES) $< --seeds=$(or $(CORPUS),$(OUT)/corpus) $(or $(CORPUS),$(OUT)/corpus) \
	    -seed=$(SEED) -runs=$(RUNS) -max_len=1024 -timeout=120 -reload=0 -detect_leaks=0 -verbosity=0 \
	    -print_final_stats=1 -print_funcs=0 -artifact_prefix=$(OUT)/ $(ARGS)

# ---- The fuzzer and the simulation share one build of the core, with no Python in it ----

# The UBSan checks that are left out would double the time to compile, and add little to ASan's.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all \
    -fno-sanitize=alignment,function,null,object-size,pointer-overflow,vptr
COMPILE = $(CLANG) -std=c++20 -Icsrc -Itests/native -g1 -fno-omit-frame-pointer -Wall -Wextra \
    -D_GLIBCXX_ASSERTIONS -MMD -MP -c -o $@
# Each folder is one translation unit. The tests replace csrc/engine and the transports.
UNIT = printf '\#include "%s"\n' $(sort $(wildcard $</*.cpp))
# Redirects these system calls to fake_syscalls.cpp.
WRAP_SYSCALLS := $(patsubst %,-Xlinker --wrap=%,getrandom process_vm_readv sched_getaffinity)
CORE := $(patsubst %,$(OUT)/%.o,base memory protocol)
FAKES := $(OUT)/fake_fabric.o $(OUT)/fake_syscalls.o

$(OUT)/fuzz $(OUT)/simulation: $(OUT)/%: $(CORE) $(FAKES) $(OUT)/%.o
	$(CLANG) $(SANITIZE) $(if $(filter fuzz,$*),-fsanitize=fuzzer) $(WRAP_SYSCALLS) $^ -o $@

$(CORE): $(OUT)/%.o: csrc/% | $(OUT)
	$(UNIT) | $(COMPILE) -O1 $(SANITIZE) -fsanitize=fuzzer-no-link \
	    -fsanitize-address-outline-instrumentation -xc++ -

$(OUT)/fuzz.o $(OUT)/simulation.o: $(OUT)/%.o: tests/native/% | $(OUT)
	$(UNIT) | $(COMPILE) -xc++ -

$(FAKES): $(OUT)/%.o: tests/native/%.cpp | $(OUT)
	$(COMPILE) $<

$(OUT):
	mkdir -p $@

-include $(wildcard $(OUT)/*.d)
