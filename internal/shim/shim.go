// Package shim is the bundled runtime's shim. It is containerd's task service for runc and crun, behind
// a layer that spares the OCI runtime the calls that do nothing:
//
//   - Where it can, it starts a [deckhand/internal/holder] instead of a pod's pause container.
//   - A container that has exited is not killed, and one that was deleted is not deleted again.
//
// It also keeps each container's exit code and last output for a containerd that restarts, or is slow.
//
// There is still one shim for each pod, so a shim's death costs one pod.
package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/runc"
	"github.com/containerd/containerd/v2/pkg/shim"
)

// Main runs the shim. containerd runs it with a command, "start" or "delete", and
// "start" runs it again as the pod's server.
func Main() {
	args, isServer := parseServerArgs(os.Args[1:])
	if !isServer {
		shim.RunShim(context.Background(), lifecycle{manager.NewShimManager("io.containerd.runc.v2")})
	} else if err := serve(args); err != nil {
		fail(err)
	}
}

func fail(err error) {
	fmt.Fprintln(os.Stderr, "shim:", err)
	os.Exit(1)
}

// noContainerFile marks a bundle for which the OCI runtime holds nothing, and nothing is mounted.
const noContainerFile = "no-container"

func markNoContainer(bundle string) error {
	return os.WriteFile(filepath.Join(bundle, noContainerFile), nil, 0o600)
}

// lifecycle has the commands that containerd runs the shim's program with.
type lifecycle struct{ shim.Shim }

// Stop cleans up after a task, in its bundle. It is meant for a shim that died, but
// containerd calls it after every task, and reports a container's exit only then.
func (l lifecycle) Stop(ctx context.Context, id string) (shim.StopStatus, error) {
	removeDeadSocket()
	if _, err := os.Stat(noContainerFile); err != nil {
		return l.Shim.Stop(ctx, id)
	}
	exit, err := runc.ReadExitStatus(".")
	if err != nil { // A holder, which ended with its shim.
		return shim.StopStatus{ExitStatus: killedStatus, ExitedAt: time.Now()}, nil
	}
	return shim.StopStatus{Pid: exit.Pid, ExitStatus: exit.Status, ExitedAt: exit.Timestamp}, nil
}

// removeDeadSocket removes the socket of the bundle's shim, if that was killed.
func removeDeadSocket() {
	var bootstrap struct{ Address string }
	text, _ := os.ReadFile("bootstrap.json") // Without it, there is no address.
	if json.Unmarshal(text, &bootstrap) != nil {
		return
	}
	conn, err := shim.AnonDialer(bootstrap.Address, time.Second)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = shim.RemoveSocket(bootstrap.Address)
	}
}
