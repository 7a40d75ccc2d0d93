// Package blockdev maps a raw block device for a pod, as the kubelet's volumepathhandler
// does: with a link in the pod's folder, and a bind mount in a folder for the volume.
//
// A loop device over that bind mount holds the device open, also while the agent is
// down. The kernel then cannot give the device's number to another disk, which a
// container would write to by mistake.
package blockdev

import (
	"errors"
	"fmt"
	"io/fs"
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

// Same reports whether two paths lead to one block device. One that leads nowhere does not.
func Same(a, b string) (bool, error) {
	var devices [2]unix.Stat_t
	for i, path := range []string{a, b} {
		if err := unix.Stat(path, &devices[i]); errors.Is(err, unix.ENOENT) {
			return false, nil
		} else if err != nil {
			return false, &fs.PathError{Op: "stat", Path: path, Err: err}
		}
	}
	return devices[0].Mode&unix.S_IFMT == unix.S_IFBLK && devices[0].Rdev == devices[1].Rdev, nil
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
