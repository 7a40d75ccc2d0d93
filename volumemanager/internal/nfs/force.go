package nfs

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// forceAfter is how long the kubelet waits for an NFS unmount before it forces it.
const forceAfter = time.Minute

var errForced = errors.New("the NFS server did not answer, so the unmount was forced")

// errShared reaches the pod's events, so it does not name the other mount, which may be
// that of a pod in another namespace.
var errShared = errors.New("the NFS server does not answer, and forcing the unmount would fail I/O on another mount of the export; " +
	"restore the server, or remove what uses that mount, which the agent's log names")

// A Teardown is the removal of one pod's NFS volume.
type Teardown struct {
	Root volume.Root
	Ref  volume.Ref
	// Unmount unmounts the volume and its subPaths.
	Unmount func() error
	// Released returns the mounts of all pods whose containers are gone for good.
	Released func() []volume.Ref
	// Waiting is told why an unmount that hangs is not forced.
	Waiting func(cause error)
}

// Run unmounts the volume, and forces that if the server does not answer for a minute.
// Forcing fails the requests in flight on every mount of the export. So a volume that is
// only busy is never forced, and neither is one whose export is mounted for anything but
// released pods: that waits for the server. After an error the caller tries again.
func (t Teardown) Run(ctx context.Context) error { return t.run(ctx, forceAfter) }

func (t Teardown) run(ctx context.Context, timeout time.Duration) error {
	done := make(chan error, 1)
	go func() {
		err := t.Unmount()
		if errors.Is(err, unix.EBUSY) {
			// The mount may be busy with a request that waits for a dead server. In that
			// case this call hangs too, and the timeout below applies.
			_ = unix.Statfs(t.Root.Mount(t.Ref), new(unix.Statfs_t))
		}
		done <- err
	}()
	var logged string
	for {
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(timeout):
		}
		table, err := mounts.Read()
		if err != nil {
			continue
		}
		left := t.mountsOf(table, t.Ref)
		if len(left) == 0 { // The kernel has detached it, and goes on waiting for the server by itself.
			return errForced
		}
		if point := t.usedAt(table, left); point != "" {
			if point != logged {
				logged = point
				klog.FromContext(ctx).Info("Not forcing the unmount of an NFS volume, since its export has another mount", "podUID", t.Ref.Pod, "volume", t.Ref.Name, "path", point)
			}
			t.Waiting(errShared)
			continue
		}
		klog.FromContext(ctx).Info("Forcing the unmount of an NFS volume whose server does not answer", "podUID", t.Ref.Pod, "volume", t.Ref.Name)
		for _, mount := range left {
			// It aborts the requests even if it then fails as busy.
			_ = unix.Unmount(mount.Mountpoint, unix.MNT_FORCE|unix.UMOUNT_NOFOLLOW)
		}
	}
}

func (t Teardown) mountsOf(table mounts.Table, ref volume.Ref) []*mountinfo.Info {
	return append(table.Within(t.Root.SubPaths(ref)), table.Within(t.Root.Mount(ref))...)
}

// usedAt returns a mount point that shares a file system with one of own and is not being
// torn down, or "". The kernel aborts requests by superblock, which the device number names.
func (t Teardown) usedAt(table mounts.Table, own []*mountinfo.Info) string {
	leaving := append([]volume.Ref{t.Ref}, t.Released()...)
	var direct []*mountinfo.Info
	for _, ref := range leaving {
		direct = append(direct, t.mountsOf(table, ref)...)
	}
	for _, point := range slices.Sorted(maps.Keys(table)) {
		other := table[point]
		shares := slices.ContainsFunc(own, func(m *mountinfo.Info) bool { return m.Major == other.Major && m.Minor == other.Minor })
		if shares && !slices.Contains(direct, other) && !t.mirrors(point, leaving) {
			return point
		}
	}
	return ""
}

// mirrors reports whether point is the second entry of a mount of refs; see [volume.Root.Below].
func (t Teardown) mirrors(point string, refs []volume.Ref) bool {
	return slices.ContainsFunc(refs, func(ref volume.Ref) bool {
		return strings.HasSuffix(point, t.Root.Below(t.Root.Mount(ref))) || strings.Contains(point, t.Root.Below(t.Root.SubPaths(ref))+"/")
	})
}
