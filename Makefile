export CGO_ENABLED = 0
GOARCH ?= $(shell go env GOARCH)
BIN ?= bin

PROGRAMS = $(addprefix $(BIN)/,deckhand deckhand-containerd containerd-shim-runc-v2)
PEERS = $(addprefix $(BIN)/,runc cni/bridge)
IMAGES = $(addprefix $(BIN)/images/,pause.tar web.tar)
# Without libseccomp's headers runc is built without it, and refuses pods that ask for a profile.
SECCOMP = $(shell echo '\#include <seccomp.h>' | $(CC) -E - >/dev/null 2>&1 && pkg-config --exists libseccomp && echo seccomp)

.PHONY: all run stop test test-unit test-root test-cluster lint clean $(PROGRAMS)
all: $(PROGRAMS) $(PEERS) $(IMAGES)

$(BIN)/deckhand:
	go build -ldflags=-s -o $@ ./cmd/deckhand

$(BIN)/deckhand-containerd:
	go build -ldflags=-s -tags no_btrfs,no_devmapper,no_zfs,no_tracing -o $@ ./cmd/deckhand-containerd

$(BIN)/containerd-shim-runc-v2:
	go build -ldflags=-s -tags no_grpc -o $@ github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2

$(BIN)/runc: packaging/peers/go.mod
	CGO_ENABLED=1 go -C packaging/peers build -ldflags=-s -tags '$(SECCOMP)' -o $(abspath $@) github.com/opencontainers/runc

$(BIN)/cni/bridge: packaging/peers/go.mod
	go -C packaging/peers build -ldflags=-s -o $(abspath $(@D))/ $(addprefix github.com/containernetworking/plugins/plugins/,main/bridge ipam/host-local meta/portmap)
	touch $@

vpath %/main.go cmd examples
$(BIN)/images/%.tar: %/main.go
	mkdir -p $(@D)
	go build -ldflags=-s -o $(BIN)/$* ./$(<D)
	GOARCH= go run ./packaging/mkimage localhost/deckhand/$*:1 $(GOARCH) $(BIN)/$* $@
	rm $(BIN)/$*

run: all
	@packaging/try start

stop:
	@packaging/try stop

test: test-unit test-root

test-unit:
	CGO_ENABLED=1 go test -race ./...

lint:
	go vet -tags root,cluster,vm ./...
	golangci-lint run

clean:
	rm -rf bin dist
