package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

// DirMode is the mode of the folders that lead to a volume.
const DirMode = 0o750

// Root is the agent's root folder. Its layout is the kubelet's, which drivers,
// backup tools and a switch between the two agents depend on.
type Root string

// Join returns a path below the root.
func (r Root) Join(names ...string) string { return filepath.Join(string(r), filepath.Join(names...)) }

// Below returns the part of a path that follows the root. If the root is a bind mount, the
// mount table lists each mount in it a second time, under the bind mount's source. Both
// entries end in that part.
func (r Root) Below(path string) string { return strings.TrimPrefix(path, r.Join()) }

// Pod returns a path below a pod's folder.
func (r Root) Pod(uid types.UID, names ...string) string {
	return r.Join("pods", string(uid), filepath.Join(names...))
}

// Mount returns a mount's folder or, for a block volume, its link to the device.
func (r Root) Mount(ref Ref) string {
	if ref.Block {
		return r.Pod(ref.Pod, "volumeDevices", string(ref.Kind), ref.Name)
	}
	return r.Pod(ref.Pod, "volumes", string(ref.Kind), ref.Name)
}

// MarkerDir returns the folder for a mount's marker files.
func (r Root) MarkerDir(ref Ref) string { return r.Pod(ref.Pod, "plugins", string(ref.Kind), ref.Name) }

// SubPaths returns the folder that holds a mount's subPath bind mounts.
func (r Root) SubPaths(ref Ref) string { return r.Pod(ref.Pod, "volume-subpaths", ref.Name) }

// List returns the names in a folder without a stat of any. A path that is missing, or
// is not a folder, gives no names and no error.
func List(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, err
}

// Touch creates an empty file, and its folder.
func Touch(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), DirMode); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o600)
}

// Exists reports whether there is anything at path.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Remove deletes files and empty folders in turn. A missing one is no error.
func Remove(paths ...string) error {
	for _, path := range paths {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// CheckDriverName refuses a CSI driver's name that is not fit to name a folder.
func CheckDriverName(name string) error {
	if len(name) > 63 || len(validation.IsDNS1123Subdomain(strings.ToLower(name))) > 0 {
		return fmt.Errorf("CSI driver name %q is invalid; use at most 63 letters, digits, dashes and dots", name)
	}
	return nil
}
