// Package usage measures the space and inodes that a volume takes.
package usage

import (
	"context"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"deckhand/internal/walk"
	"deckhand/volumemanager/internal/volume"
)

// FileSystem measures a volume that is a file system of its own.
func FileSystem(path string) (*volume.Usage, error) {
	var s unix.Statfs_t
	if err := unix.Statfs(path, &s); err != nil {
		return nil, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	block := uint64(s.Bsize) //nolint:gosec // A block size is positive.
	u := &volume.Usage{}
	u.CapacityBytes, u.AvailableBytes, u.UsedBytes = new(s.Blocks*block), new(s.Bavail*block), new((s.Blocks-s.Bfree)*block)
	u.Inodes, u.InodesFree, u.InodesUsed = new(s.Files), new(s.Ffree), new(s.Files-s.Ffree)
	return u, nil
}

// Folder measures a volume that shares its file system: what is used is the
// folder's own, with a file of several names counted once.
func Folder(ctx context.Context, path string) (*volume.Usage, error) {
	u, err := FileSystem(path)
	if err != nil {
		return nil, err
	}
	bytes, inodes, err := walk.Size(ctx, path)
	if err != nil {
		return nil, err
	}
	u.UsedBytes, u.InodesUsed = &bytes, &inodes
	return u, nil
}

// Device measures a raw block device, which has only a size.
func Device(path string) (*volume.Usage, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	u := &volume.Usage{}
	u.CapacityBytes = new(uint64(size)) //nolint:gosec // A size is positive.
	return u, nil
}
