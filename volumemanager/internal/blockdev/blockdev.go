// Package blockdev leaves the marks by which a pod's raw block device is found:
// a link in the pod's folder, and a bind mount in a folder for each volume.
package blockdev

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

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

// Map binds device to the file at path.
func Map(device, path string) error {
	if mounted, err := mountid.IsMountPoint(path); err != nil || mounted {
		return err
	}
	if err := volume.Mark(path); err != nil {
		return err
	}
	return mounts.Bind(device, path)
}

// Unmap undoes Map. A kubelet also holds the device open through a loop device
// over path, which is let go first.
func Unmap(path string) error {
	dir, err := filepath.EvalSymlinks(filepath.Dir(path))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file") // The pattern is valid.
	for _, loop := range loops {
		backing, err := os.ReadFile(loop)
		if err == nil && strings.TrimSuffix(string(backing), "\n") == filepath.Join(dir, filepath.Base(path)) {
			if err := detach(filepath.Join("/dev", filepath.Base(filepath.Dir(filepath.Dir(loop))))); err != nil {
				return err
			}
		}
	}
	return mounts.Release(path)
}

func detach(loop string) error {
	f, err := os.Open(loop)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	if err := unix.IoctlSetInt(int(f.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
		return fmt.Errorf("detach %s: %w", loop, err)
	}
	return nil
}
