package walk

import (
	"context"

	"golang.org/x/sys/unix"
)

// Size returns the disk space and inodes that a tree takes on its own file
// system, with a file of several names counted once. A corner that cannot be
// read is left out, so that it cannot hide the rest from a limit.
func Size(ctx context.Context, root string) (bytes, inodes uint64, err error) {
	linked := map[uint64]bool{}
	err = Visitor{OneDevice: true, Visit: func(e *Entry) error {
		if e.Stat.Nlink > 1 && e.Stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			if linked[e.Stat.Ino] {
				return nil
			}
			linked[e.Stat.Ino] = true
		}
		bytes += uint64(e.Stat.Blocks) * 512 //nolint:gosec // A count is positive.
		inodes++
		return nil
	}}.Tree(ctx, root)
	if err != nil && (inodes == 0 || ctx.Err() != nil) {
		return 0, 0, err
	}
	return bytes, inodes, nil
}
