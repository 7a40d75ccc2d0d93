// Package usage reads resource usage from cgroups and from /proc. The kubelet
// gets the same from cAdvisor. The package keeps nothing: each call asks the
// kernel. An error for something that does not
// exist, or no longer does, matches [fs.ErrNotExist].
//
// The files are read by hand, and not with github.com/opencontainers/cgroups, for
// speed. For the 300 cgroups of 100 pods on cgroup v1, reading all stats takes 93 ms
// of CPU here and 189 ms there, and reading CPU and memory alone 23 and 143 ms.
package usage

import (
	"bytes"
	"errors"
	"io/fs"
	"iter"
	"strconv"

	"golang.org/x/sys/unix"
)

// A buffer has room for most of the kernel's files.
type buffer [4096]byte

// read returns a file's content, in b if it fits. A scrape reads thousands, and
// os.ReadFile would spend more system calls on each than the reading takes.
func (b *buffer) read(dir, name string) ([]byte, error) {
	if dir == "" {
		return nil, &fs.PathError{Op: "find the controller of", Path: name, Err: fs.ErrNotExist}
	}
	path := dir + "/" + name
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	for text := b[:0]; ; {
		if len(text) == cap(text) {
			text = append(make([]byte, 0, 2*len(text)), text...)
		}
		n, err := unix.Read(fd, text[len(text):cap(text)])
		switch {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.ENODEV), errors.Is(err, unix.ESRCH): // Its cgroup or process went after the open.
			return nil, &fs.PathError{Op: "read", Path: path, Err: fs.ErrNotExist}
		case err != nil:
			return nil, &fs.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return text, nil
		default:
			text = text[:len(text)+n]
		}
	}
}

// number reads a file that holds one limit or count.
func (b *buffer) number(dir, name string) (uint64, error) {
	text, err := b.read(dir, name)
	return number(text), err
}

// number returns zero for each way in which the kernel says "no limit": "max",
// -1, and the largest multiple of the page size.
func number(text []byte) uint64 {
	n, err := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64)
	if err != nil || n >= 1<<63-1<<16 {
		return 0
	}
	return n
}

// pairs yields the first word and the rest of each line.
func pairs(text []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, rest []byte) bool) {
		for line := range bytes.Lines(text) {
			if key, rest, found := bytes.Cut(line, []byte(" ")); found && !yield(key, rest) {
				return
			}
		}
	}
}

// settings yields the words of the form key=value.
func settings(text []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for word := range bytes.FieldsSeq(text) {
			if key, value, found := bytes.Cut(word, []byte("=")); found && !yield(key, value) {
				return
			}
		}
	}
}
