package shim

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// longestDrain is less than the 10 s that containerd allows itself to handle an exit.
	longestDrain = 5 * time.Second
	drainPoll    = time.Millisecond
)

// An output keeps what a container has printed until containerd has read it.
//
// containerd opens a container's FIFOs in the background, and gives that up when it deletes the task. A container that
// ends first loses its log, as a short one can on a busy node. So does one that ends while containerd is down, since a
// FIFO's content goes with its last descriptor. An output holds a descriptor of each FIFO, and never reads from it.
//
// A nil output has nothing to keep.
type output struct {
	mu    sync.Mutex
	fifos []heldFIFO
}

type heldFIFO struct {
	path string
	fd   int
}

// holdOutput ignores a path that is not a FIFO's, such as a logging URI.
func holdOutput(paths ...string) *output {
	o := &output{}
	for _, path := range paths {
		var info unix.Stat_t
		if unix.Stat(path, &info) != nil || info.Mode&unix.S_IFMT != unix.S_IFIFO {
			continue
		}
		// An os.File would wake the shim at each write.
		if fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			o.fifos = append(o.fifos, heldFIFO{path, fd})
		}
	}
	return o
}

// drained reports whether the FIFO is empty, and has no writer left.
func (f heldFIFO) drained() bool {
	// A reader's open waits for a writer, and poll reports no hang-up before it has seen one.
	// The shim may have closed its own by now, and opens none for the stderr of a terminal.
	if writer, err := unix.Open(f.path, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
		_ = unix.Close(writer)
	}
	polled := []unix.PollFd{{Fd: int32(f.fd), Events: unix.POLLIN}}
	_, err := unix.Poll(polled, 0)
	return err == nil && polled[0].Revents == unix.POLLHUP
}

// drained reports whether all has been read. It is for a container that has exited.
func (o *output) drained() bool {
	if o == nil {
		return true
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.fifos = slices.DeleteFunc(o.fifos, func(f heldFIFO) bool {
		drained := f.drained()
		if drained {
			_ = unix.Close(f.fd)
		}
		return drained
	})
	return len(o.fifos) == 0
}

// awaitDrained gives up after longestDrain, since a process that left the container may still hold its stdout.
func (o *output) awaitDrained(ctx context.Context) {
	for deadline := time.Now().Add(longestDrain); !o.drained() && ctx.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(drainPoll)
	}
}

func (o *output) release() {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, f := range o.fifos {
		_ = unix.Close(f.fd)
	}
	o.fifos = nil
}
