package shim

import (
	"fmt"
	"os"
	"syscall"
)

// RestartOnOneCPU replaces a pod's server with itself under GOMAXPROCS=1. For the program's other uses it does nothing.
//
// containerd's "start" command always sets GOMAXPROCS=4. With several threads, most of a shim's CPU time goes to the
// threads waking each other. A call of runtime.GOMAXPROCS would come too late for the memory: Go keeps what it has set
// up for the other three, which is 300 KiB in each shim.
//
// Call it from an init function, which runs on the process's first thread. "start" writes to the
// server's files in /proc meanwhile, and an exec from another thread would end the one that they belong to.
func RestartOnOneCPU() {
	if _, isServer := parseServerArgs(os.Args[1:]); !isServer || os.Getenv("GOMAXPROCS") == "1" {
		return
	}
	fail(fmt.Errorf("restart on one CPU: %w", execOnOneCPU()))
}

// execOnOneCPU returns only if it fails.
func execOnOneCPU() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.Setenv("GOMAXPROCS", "1"); err != nil {
		return err
	}
	return syscall.Exec(self, os.Args, os.Environ())
}
