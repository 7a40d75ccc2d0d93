package logs

import (
	"context"
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A notifier tells of the next change to a file. It uses inotify's one-shot
// watches, which fsnotify does not offer: with lasting ones, every line that a
// container writes would wake the agent.
type notifier struct {
	events *os.File

	mu      sync.Mutex
	fd      int // -1 once closed
	waiting map[int]chan struct{}
}

func newNotifier() (*notifier, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("inotify_init1", err)
	}
	return &notifier{fd: fd, events: os.NewFile(uintptr(fd), "inotify"), waiting: map[int]chan struct{}{}}, nil
}

// next returns a channel that is closed when the file at path is next written,
// moved or unlinked. It is nil if the file cannot be watched, or n is nil.
func (n *notifier) next(path string) (changed <-chan struct{}, disarm func()) {
	if n == nil {
		return nil, func() {}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	watch, err := unix.InotifyAddWatch(n.fd, path, unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_MOVE_SELF|unix.IN_ONESHOT)
	if err != nil {
		return nil, func() {}
	}
	if n.waiting[watch] == nil {
		n.waiting[watch] = make(chan struct{})
	}
	return n.waiting[watch], func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.fire(watch) {
			_, _ = unix.InotifyRmWatch(n.fd, uint32(watch)) // It may just have fired.
		}
	}
}

func (n *notifier) fire(watch int) bool {
	waiter := n.waiting[watch]
	if waiter != nil {
		close(waiter)
		delete(n.waiting, watch)
	}
	return waiter != nil
}

func (n *notifier) run(ctx context.Context) {
	context.AfterFunc(ctx, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.fd = -1
		_ = n.events.Close()
	})
	// Events for a watch on a file carry no name, so all have one size.
	buffer := make([]byte, 64*unix.SizeofInotifyEvent)
	for {
		size, err := n.events.Read(buffer)
		if err != nil {
			return
		}
		n.mu.Lock()
		for at := 0; at < size; at += unix.SizeofInotifyEvent {
			watch := int(int32(binary.NativeEndian.Uint32(buffer[at:])))
			n.fire(watch)
			if watch == -1 { // The queue overflowed.
				for watch := range n.waiting {
					n.fire(watch)
				}
			}
		}
		n.mu.Unlock()
	}
}
