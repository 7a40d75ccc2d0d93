//go:build root

package nfs

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// mountBusy mounts a volume, and holds a descriptor of it until release is called.
func mountBusy(t *testing.T, kind, options string) (p Plugin, ref volume.Ref, release func()) {
	p, ref = Plugin{Root: volume.Root(t.TempDir())}, volume.Ref{Pod: "p", Kind: volume.NFS, Name: "v"}
	path := p.Root.Mount(ref)
	if err := errors.Join(os.MkdirAll(path, 0o700), unix.Mount("test", path, kind, 0, options)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(path, unix.MNT_DETACH) })
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	return p, ref, func() { _ = unix.Close(fd) }
}

// A FUSE mount that nobody serves stands in for NFS: its requests wait until an unmount is forced.
func TestADeadMountIsForcedOnlyOnceNoRunningPodSharesIt(t *testing.T) {
	server, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Close(server) }()
	p, ref, release := mountBusy(t, "fuse", fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server))
	other := volume.Ref{Pod: "other", Kind: volume.NFS, Name: "v"}
	shared := p.Root.Mount(other)
	if err := errors.Join(os.MkdirAll(shared, 0o700), mounts.Bind(p.Root.Mount(ref), shared)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(shared, unix.MNT_DETACH) })
	aborted := make(chan error, 1)
	go func() {
		err := unix.Statfs(p.Root.Mount(ref), new(unix.Statfs_t))
		release()
		aborted <- err
	}()
	tearDown := func() error { return p.Unpublish(t.Context(), ref) }
	released := []volume.Ref{ref}
	waits := 0
	err = Teardown{Root: p.Root, Ref: ref, Unmount: tearDown,
		Released: func() []volume.Ref { return released },
		Waiting: func(cause error) {
			if !errors.Is(cause, errShared) || strings.Contains(cause.Error(), shared) || len(aborted) > 0 {
				t.Errorf("%d requests are aborted, and it waits because: %v", len(aborted), cause)
			}
			waits++
			if waits == 3 {
				released = append(released, other)
			}
		},
	}.run(t.Context(), 50*time.Millisecond)
	if err == nil || waits != 3 {
		t.Fatalf("got %v after %d waits, want a busy mount that is forced after 3", err, waits)
	}
	select {
	case err := <-aborted:
		t.Logf("the request ended with: %v", err)
	case <-time.After(time.Minute):
		t.Fatal("the request that keeps it busy was not aborted")
	}
	if err := tearDown(); err != nil || volume.Exists(p.Root.Mount(ref)) {
		t.Errorf("the next attempt: %v", err)
	}
}

func TestABusyMountThatAnswersIsNotWaitedFor(t *testing.T) {
	p, ref, release := mountBusy(t, "tmpfs", "")
	defer release()
	teardown := Teardown{Root: p.Root, Ref: ref, Unmount: func() error { return p.Unpublish(t.Context(), ref) }}
	if err := teardown.Run(t.Context()); !errors.Is(err, unix.EBUSY) {
		t.Errorf("got %v, want EBUSY", err)
	}
}
