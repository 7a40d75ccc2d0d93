package bundled

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"deckhand/internal/atomicfile"
)

// linkDir holds links to the shim and runc. containerd notes their paths with
// each container, and loses the container if they lead nowhere. Through links,
// they hold when the programs are installed somewhere else.
func (r *Runtime) linkDir() string { return filepath.Join(r.RunDir, "bin") }

func (r *Runtime) linkPrograms() error {
	// containerd asks the shim about runc's features without saying where runc is.
	if err := errors.Join(os.Setenv("PATH", r.ProgramDir+":"+os.Getenv("PATH")), os.MkdirAll(r.linkDir(), 0o700)); err != nil {
		return err
	}
	runc, err := exec.LookPath("runc")
	if err != nil {
		return fmt.Errorf("%w; install your distribution's runc, or put one in %s", err, r.ProgramDir)
	}
	return errors.Join(r.link(runc), r.link(filepath.Join(r.ProgramDir, "containerd-shim-runc-v2")))
}

// link replaces a program's link in one step, since running shims follow it.
func (r *Runtime) link(program string) error {
	target, err := filepath.Abs(program)
	if err != nil {
		return err
	}
	return atomicfile.Symlink(target, filepath.Join(r.linkDir(), filepath.Base(program)))
}
