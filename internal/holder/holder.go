// Package holder makes a pod's namespaces without an OCI runtime, and starts the process that
// keeps them alive, pod-holder. It replaces the pause container of most pods.
//
// A holder runs no code of the pod's and has no root filesystem, cgroup or PID namespace of
// its own. So it can only stand in where the pod's containers cannot see it: not for a pod
// that shares its own process namespace or the host's, and not for one with a user namespace.
package holder

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Program is the holder's file, which lies beside the shim's.
const Program = "pod-holder"

// allowedKey travels with containerd's call to the shim. The sandbox's OCI spec does not tell
// whether containers will join its PID namespace, and an annotation could be forged by the pod.
const allowedKey = "deckhand-holder-allowed"

// Allow tells the shim that no container will join the PID namespace of the sandbox made with ctx.
func Allow(ctx context.Context) context.Context {
	metadata := ttrpc.MD{}
	if outer, ok := ttrpc.GetMetadata(ctx); ok {
		metadata = outer.Clone()
	}
	metadata.Set(allowedKey, "true")
	return ttrpc.WithMetadata(ctx, metadata)
}

// Allowed reports whether the caller has used [Allow].
func Allowed(ctx context.Context) bool {
	_, ok := ttrpc.GetMetadataValue(ctx, allowedKey)
	return ok
}

// Namespaces describes what a pod's containers share. The zero value is the host's namespaces.
type Namespaces struct {
	// Network is the path of a namespace that exists already.
	Network string
	// UTS and IPC ask for new namespaces.
	UTS, IPC bool
	Hostname string
	// Sysctls are all of the network namespace.
	Sysctls map[string]string
}

// A Spec is the part of a sandbox's OCI spec that decides on a holder. To decode
// a whole [specs.Spec], each pod's shim would keep 200 KiB of tables.
type Spec struct {
	Hostname   string    `json:"hostname"`
	Domainname string    `json:"domainname"`
	Hooks      *struct{} `json:"hooks"`
	Linux      *struct {
		Namespaces []specs.LinuxNamespace `json:"namespaces"`
		Sysctl     map[string]string      `json:"sysctl"`
		NetDevices map[string]struct{}    `json:"netDevices"`
	} `json:"linux"`
}

// For reads a sandbox's OCI spec. It returns false if the spec asks for anything that a holder
// does not do. The OCI runtime then gets the spec, and with it the job of refusing a bad one.
func For(spec *Spec) (Namespaces, bool) {
	if spec.Linux == nil || spec.Hooks != nil || spec.Domainname != "" || len(spec.Linux.NetDevices) > 0 {
		return Namespaces{}, false
	}
	n := Namespaces{Hostname: spec.Hostname, Sysctls: spec.Linux.Sysctl}
	for _, namespace := range spec.Linux.Namespaces {
		isNew := namespace.Path == ""
		switch kind := namespace.Type; {
		case kind == specs.NetworkNamespace && !isNew:
			n.Network = namespace.Path
		case kind == specs.UTSNamespace && isNew:
			n.UTS = true
		case kind == specs.IPCNamespace && isNew:
			n.IPC = true
		case isNew && (kind == specs.MountNamespace || kind == specs.CgroupNamespace || kind == specs.PIDNamespace):
			// These would be the pause container's alone.
		default:
			return Namespaces{}, false
		}
	}
	for name := range n.Sysctls {
		if n.Network == "" || !strings.HasPrefix(name, "net.") || strings.Contains(name, "/") {
			return Namespaces{}, false
		}
	}
	return n, n.UTS || n.Hostname == ""
}

// Enter makes the namespaces and calls start in them. They last as long as a process that start forks.
func (n Namespaces) Enter(start func() error) error {
	done := make(chan error)
	onDisposableThread(func() {
		err := n.enter()
		if err == nil {
			err = start()
		}
		done <- err
	})
	return <-done
}

// onDisposableThread runs work on a thread that ends with it, so no other goroutine meets its namespaces.
func onDisposableThread(work func()) {
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			work()
			return
		}
		// The main thread cannot end, and /proc/self shows its namespaces. While it is held, work gets another.
		defer runtime.UnlockOSThread()
		begun := make(chan struct{})
		onDisposableThread(func() {
			close(begun)
			work()
		})
		<-begun
	}()
}

// enter moves the calling thread. The kernel looks up a host name or a sysctl in the caller's namespaces.
func (n Namespaces) enter() error {
	if n.Network != "" {
		file, err := os.Open(n.Network)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(file.Fd()), unix.CLONE_NEWNET), file.Close()); err != nil {
			return fmt.Errorf("join network namespace %s: %w", n.Network, err)
		}
	}
	if n.IPC {
		if err := unix.Unshare(unix.CLONE_NEWIPC); err != nil {
			return fmt.Errorf("make an IPC namespace: %w", err)
		}
	}
	if n.UTS {
		if err := unix.Unshare(unix.CLONE_NEWUTS); err != nil {
			return fmt.Errorf("make a UTS namespace: %w", err)
		}
		if n.Hostname != "" {
			if err := unix.Sethostname([]byte(n.Hostname)); err != nil {
				return fmt.Errorf("set host name %q: %w", n.Hostname, err)
			}
		}
	}
	for name, value := range n.Sysctls {
		if err := os.WriteFile(filepath.Join("/proc/sys", strings.ReplaceAll(name, ".", "/")), []byte(value), 0); err != nil {
			return fmt.Errorf("set sysctl %s: %w", name, err)
		}
	}
	return nil
}
