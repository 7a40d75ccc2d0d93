package exitcodes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// bundleExit is the file exit.json, which containerd's own shim writes into a bundle as its task exits.
type bundleExit struct {
	Timestamp time.Time
	Status    int32
}

// bundleFolder is that of CRI's bundles, below containerd's state folder.
func bundleFolder(state string) string {
	return filepath.Join(state, "io.containerd.runtime.v2.task", "k8s.io")
}

// RestoreFromBundles is like [Restore], but takes the exits from the tasks' bundles. It
// must run before containerd starts, which deletes the bundle of a task that has exited.
func RestoreFromBundles(root, state string) error {
	bundles, _ := os.ReadDir(bundleFolder(state)) // There is no folder before the first container.
	var failures []error
	for _, bundle := range bundles {
		err := restoreFromBundle(filepath.Join(bundleFolder(state), bundle.Name(), "exit.json"), filepath.Join(criFolder(root), bundle.Name(), "status"))
		if err != nil && !errors.Is(err, fs.ErrNotExist) { // A running task has no exit, and a sandbox no status.
			failures = append(failures, fmt.Errorf("container %s: %w", bundle.Name(), err))
		}
	}
	return errors.Join(failures...)
}

func restoreFromBundle(exitPath, statusPath string) error {
	var exit bundleExit
	if err := read(exitPath, &exit); err != nil {
		return err
	}
	if exit.Timestamp.IsZero() {
		return fmt.Errorf("%s has no Timestamp", exitPath)
	}
	return saveExit(statusPath, Exit{FinishedAt: exit.Timestamp, Code: exit.Status})
}
