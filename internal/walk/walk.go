// Package walk visits a tree that a container may be changing. It moves by
// descriptor and follows no link, so it cannot be led outside the tree.
package walk

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// maxDepth bounds the descriptors that one walk holds.
const maxDepth = 1024

var errTooDeep = errors.New("folders are nested too deeply")

// An Entry is a file, by its open folder and its name there.
type Entry struct {
	Dir  int
	Name string
	Stat unix.Stat_t
}

// A Visitor has its Visit see each entry, a folder after its content.
type Visitor struct {
	Visit func(*Entry) error
	// OneDevice leaves out whatever lies on another file system.
	OneDevice bool
}

// Tree visits root and all below it. It goes on past failures and returns the
// first; a file that vanishes is none.
func (v Visitor) Tree(ctx context.Context, root string) error {
	top := Entry{Dir: unix.AT_FDCWD, Name: root}
	if err := unix.Lstat(root, &top.Stat); err != nil {
		return &fs.PathError{Op: "stat", Path: root, Err: err}
	}
	err := v.entry(ctx, &top, "", 0)
	return cmp.Or(ctx.Err(), err)
}

func (v Visitor) entry(ctx context.Context, e *Entry, parent string, depth int) error {
	var below error
	if e.Stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		below = v.folder(ctx, e, parent, depth)
	}
	if err := ctx.Err(); err != nil { // A folder is visited only once its content has been.
		return err
	}
	return cmp.Or(below, describe(parent, e.Name, v.Visit(e)))
}

func (v Visitor) folder(ctx context.Context, e *Entry, parent string, depth int) error {
	if depth == maxDepth {
		return describe(parent, e.Name, errTooDeep)
	}
	fd, err := unix.Openat(e.Dir, e.Name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return describe(parent, e.Name, err)
	}
	dir := os.NewFile(uintptr(fd), filepath.Join(parent, e.Name))
	defer func() { _ = dir.Close() }()
	var first error
	for ctx.Err() == nil {
		names, err := dir.Readdirnames(256)
		for _, name := range names {
			child := Entry{Dir: fd, Name: name}
			if err := unix.Fstatat(fd, name, &child.Stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
				first = cmp.Or(first, describe(dir.Name(), name, err))
			} else if !v.OneDevice || child.Stat.Dev == e.Stat.Dev {
				first = cmp.Or(first, v.entry(ctx, &child, dir.Name(), depth+1))
			}
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return cmp.Or(first, describe(parent, e.Name, err))
		}
	}
	return first
}

func describe(parent, name string, err error) error {
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return &fs.PathError{Op: "visit", Path: filepath.Join(parent, name), Err: err}
}
