package shim

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containerd/fifo"
	"golang.org/x/sys/unix"
)

// printing returns a FIFO's path, its held output, and the shim's end of it.
func printing(t *testing.T) (string, *output, *os.File) {
	path := filepath.Join(t.TempDir(), "stdout")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	writer, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	held := holdOutput(path, "", "file:///var/log/other", t.TempDir())
	t.Cleanup(func() {
		held.release()
		_ = writer.Close()
	})
	return path, held, writer
}

func TestAReaderThatOpensAfterTheExitGetsTheOutput(t *testing.T) {
	path, held, writer := printing(t)
	_, _ = writer.WriteString("last words\n")
	_ = writer.Close()
	if held.drained() {
		t.Fatal("it is drained before any read")
	}

	// This is how containerd opens and reads it, and gives up at the task's deletion.
	opening, giveUp := context.WithCancel(t.Context())
	reader, err := fifo.OpenFifo(opening, path, unix.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = reader.Close() }()
	go func() {
		held.awaitDrained(t.Context())
		giveUp()
	}()
	if got, err := io.ReadAll(reader); string(got) != "last words\n" || err != nil {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestTheWaitForOutputEndsWithItsWriterOrAtTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, held, writer := printing(t)
		waited := func() time.Duration {
			began := time.Now()
			held.awaitDrained(t.Context())
			return time.Since(began)
		}
		if got := waited(); got != longestDrain {
			t.Errorf("with a writer it waited %v, want %v", got, longestDrain)
		}
		_ = writer.Close()
		if got := waited(); got != 0 {
			t.Errorf("with nothing to read it waited %v", got)
		}
	})
}
