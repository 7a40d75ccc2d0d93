export CGO_ENABLED = 0
GOARCH ?= $(shell go env GOARCH)
BIN ?= bin

PEERS = $(addprefix $(BIN)/,runc cni/bridge cni/deckhand-bridge)
PROGRAMS = $(addprefix $(BIN)/,deckhand kubectl-deckhand deckhand-containerd containerd-shim-runc-v2 pod-holder)
IMAGES = $(addprefix $(BIN)/images/,pause.tar web.tar deviceplugin.tar)
ROOT_PACKAGES = $(sort $(dir $(shell grep -rl --include='*_test.go' --exclude-dir=test '^//go:build root' .)))

.PHONY: all shipped dist vulncheck install run stop test test-unit test-root test-cluster test-vm test-hosts test-cri test-upgrade test-dist conformance chaos soak bench lint clean $(PROGRAMS) $(BIN)/runc $(BIN)/tools/fakeruntime
all: $(PROGRAMS) $(PEERS) $(IMAGES)

# gRPC's tracing pages use templates, which make the linker keep every method: 6 MB more.
$(BIN)/deckhand:
	go build -ldflags=-s -tags grpcnotrace -o $@ ./cmd/deckhand

$(BIN)/kubectl-deckhand:
	go build -ldflags=-s -o $@ ./cmd/kubectl-deckhand

$(BIN)/deckhand-containerd:
	go build -ldflags=-s -tags no_btrfs,no_devmapper,no_zfs,no_tracing -o $@ ./cmd/deckhand-containerd

$(BIN)/containerd-shim-runc-v2:
	go build -ldflags=-s -tags no_grpc -o $@ ./cmd/containerd-shim-runc-v2

$(BIN)/pod-holder:
	go build -ldflags='-s -E main.hold' -o $@ ./cmd/pod-holder

$(BIN)/tools/fakeruntime:
	go build -o $@ ./test/fakeruntime

# The rest is of use without it. What runs containers checks again, and stops if there is none.
$(BIN)/runc:
	@packaging/runc $@ || true

.PHONY: $(BIN)/cni/deckhand-bridge
$(BIN)/cni/deckhand-bridge:
	go build -ldflags=-s -o $@ ./cmd/deckhand-bridge

$(BIN)/cni/bridge: packaging/peers/go.mod
	go -C packaging/peers build -ldflags=-s -o $(abspath $(@D))/ $(addprefix github.com/containernetworking/plugins/plugins/,main/bridge ipam/host-local meta/portmap)
	touch $@

vpath %/main.go cmd examples examples/pinned
$(BIN)/images/%.tar: %/main.go
	mkdir -p $(@D)
	go build -ldflags=-s -o $(BIN)/$* ./$(<D)
	GOARCH= go run ./packaging/mkimage -user 65535:65535 localhost/deckhand/$*:1 $(GOARCH) $(BIN)/$* $@
	rm $(BIN)/$*

# What the packages hold. None of it needs cgo, so it builds for any GOARCH; runc is the distribution's.
shipped: $(PROGRAMS) $(BIN)/cni/bridge $(BIN)/cni/deckhand-bridge $(IMAGES)

bin/tools/nfpm: packaging/nfpm/go.mod
	GOARCH= go -C packaging/nfpm build -ldflags=-s -o $(abspath $@) tool

bin/tools/govulncheck: packaging/vulncheck/go.mod
	GOARCH= go -C packaging/vulncheck build -ldflags=-s -o $(abspath $@) tool

# SIGNING_KEY names a key of gpg's. The programs hold neither their folder's path nor git's state.
ARCHITECTURES ?= amd64 arm64
# The kubectl plugin also runs where the agent does not.
PLUGIN_SYSTEMS ?= linux darwin windows
dist: export GOFLAGS += -trimpath -buildvcs=false
dist: bin/deckhand bin/tools/nfpm
	rm -rf dist
	set -e; for arch in $(ARCHITECTURES); do \
		$(MAKE) shipped GOARCH=$$arch BIN=bin/$$arch; \
		packaging/pack $$arch bin/$$arch dist; \
		for system in $(PLUGIN_SYSTEMS); do packaging/pack-plugin $$system $$arch dist; done; \
	done
	cd dist && export LC_ALL=C && sha256sum * >SHA256SUMS
ifdef SIGNING_KEY
	gpg --batch --local-user '$(SIGNING_KEY)' --armor --detach-sign dist/SHA256SUMS
endif

VULNDB ?= https://vuln.go.dev
vulncheck: shipped bin/tools/govulncheck
	status=0; for program in $(PROGRAMS) $(BIN)/cni/*; do \
		echo "$$program:"; bin/tools/govulncheck -db '$(VULNDB)' -mode binary $$program || status=1; \
	done; exit $$status

# It takes PREFIX and DESTDIR.
install: shipped
	packaging/stage $(BIN) $(BIN)/stage
	$(BIN)/stage/install

run: all
	@packaging/try start

stop:
	@packaging/try stop

test: test-unit test-root

test-unit:
	CGO_ENABLED=1 go test -race ./...

# The end-to-end tests make namespaces of their own; the others that need root get one set.
# Tests that run the built programs need -count=1, since Go does not see that those have changed.
test-root:
ifeq ($(shell id -u),0)
	$(MAKE) all
	test/lab/install
	test/lab/isolate go test -tags root $(ROOT_PACKAGES)
	go test -tags root -count=1 -timeout 20m ./test/e2e
else
	@echo "The unit tests have run. The rest need root: run 'sudo make test' for them."
endif

# RELEASE names the release of Kubernetes, such as 1.37.2, and FROM the one that kubeadm upgrades to it.
test-cluster: all
	test/lab/install cluster
	$(if $(FROM),RELEASE=$(FROM) test/lab/install kubernetes)
	go test -tags cluster -count=1 -timeout 25m ./test/cluster

# docs/developers/testing.md lists its variables.
conformance: export RELEASE ?= 1.34.3
conformance: all
	packaging/stage bin bin/stage
	test/lab/install conformance
	go test -tags conformance -count=1 -timeout 0 -v -run TestKubernetesOwnSuite ./test/conformance

test-cri: all
	test/lab/install cri
	go test -tags conformance -count=1 -timeout 1h -v -run TestCRIToolsSuite ./test/conformance

test-vm: shipped bin/tools/nfpm
	test/vm/run

# JOB picks among the jobs.
test-hosts: export GUEST ?= bin/vm/hosts-guest
test-hosts: export PACKAGES = sudo,apparmor,secilc,nfs-kernel-server
test-hosts: shipped
	test/vm/run $(or $(JOB),apparmor selinux nfs $(addprefix nodesuite-,cpus topology memory devices cgroups serial resize))

RELEASED ?= $(shell sed -n 's/^Released commit: `\(.*\)`$$/\1/p' DEVELOPERS.md)
test-upgrade: all
	test/lab/install kubernetes
	rm -rf bin/released && mkdir -p bin/released/source
	git archive $(RELEASED) | tar -x -C bin/released/source
	$(MAKE) -C bin/released/source shipped BIN=$(abspath bin/released)
	rm -rf bin/released/source
	go test -tags upgrade -count=1 ./test/upgrade

test-dist:
	go test -tags dist -count=1 -timeout 1h ./test/dist

chaos: all
	test/lab/install
	go test -tags chaos -count=1 -timeout 2h -v ./test/chaos

soak: $(BIN)/deckhand $(BIN)/tools/fakeruntime
	test/lab/install cluster
	go test -tags soak -count=1 -timeout 3h -v ./test/soak

# BENCH picks among Cold, Latency, Load, Scale, Updates and Workloads. RELEASE names the release of Kubernetes, such as 1.37.2.
bench: all $(BIN)/tools/fakeruntime
	test/lab/install cluster
	go test -tags bench -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout 0 ./test/bench

lint:
	go vet -tags root,cluster,counts,vm,upgrade,dist,conformance,chaos,soak,bench ./...
	for system in $(PLUGIN_SYSTEMS); do GOOS=$$system go vet ./cmd/kubectl-deckhand || exit; done
	golangci-lint run

clean:
	rm -rf bin dist
