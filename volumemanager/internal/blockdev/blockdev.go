// Package blockdev maps a raw block device for a pod, as the kubelet's volumepathhandler
// does: with a link in the pod's folder, and a bind mount in a folder for the volume.
//
// A loop device over that bind mount holds the device open, also while the agent is
// down. The kernel then cannot give the device's number to another disk, which a
// container would write to by mistake.
package blockdev

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"deckhand/internal/mountid"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// Link points link at device, which need not exist yet.
func Link(device, link string) error {
	if old, err := os.Readlink(link); err == nil && old == device {
		return nil
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(link), volume.DirMode), volume.Remove(link)); err != nil {
		return err
	}
	return os.Symlink(device, link)
}

// Map binds device to the file at path, and holds the device open until Unmap.
func Map(device, path string) error {
	mounted, err := mountid.IsMountPoint(path)
	if err != nil {
		return err
	}
	if !mounted {
		if err := volume.Touch(path); err != nil {
			return err
		}
		if err := mounts.Bind(device, path); err != nil {
			return err
		}
	}
	loops, err := loopsOver(path)
	if err != nil || len(loops) > 0 {
		return err
	}
	if err := attachLoop(path); err != nil {
		return fmt.Errorf("hold the device open through a loop device: %w", err)
	}
	return nil
}

// Mapped reports whether link leads to the device that is bound to the file at path.
func Mapped(link, path string) (bool, error) {
	var linked, bound unix.Stat_t
	err := cmp.Or(unix.Stat(link, &linked), unix.Stat(path, &bound))
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return bound.Mode&unix.S_IFMT == unix.S_IFBLK && linked.Rdev == bound.Rdev, err
}

// Unmap undoes Map. It also undoes a mapping that a kubelet made.
func Unmap(path string) error {
	loops, err := loopsOver(path)
	if err != nil {
		return err
	}
	for _, loop := range loops {
		if err := detachLoop(loop); err != nil {
			return err
		}
	}
	return mounts.CleanupMountPoint(path)
}
