// Package hostpath checks, and for some types makes, a path on the node. It
// mounts nothing and never deletes.
package hostpath

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// Plugin serves hostPath volumes, inline and persistent.
type Plugin struct{}

func source(spec *volume.Spec) *v1.HostPathVolumeSource {
	if spec.PV != nil {
		return spec.PV.Spec.HostPath
	}
	return spec.Source.HostPath
}

// Locate implements [volume.Plugin].
func (Plugin) Locate(spec *volume.Spec) volume.Location {
	return volume.Location{Path: source(spec).Path}
}

// Publish implements [volume.Plugin].
func (Plugin) Publish(_ context.Context, spec *volume.Spec, again bool) (volume.Outcome, error) {
	if again {
		return volume.Outcome{}, nil
	}
	return volume.Outcome{}, volume.NoEffect(check(source(spec).Path, ptr.Deref(source(spec).Type, v1.HostPathUnset)))
}

func check(path string, kind v1.HostPathType) error {
	if slices.Contains(strings.Split(path, "/"), "..") {
		return fmt.Errorf("hostPath %q must not contain \"..\"", path)
	}
	var want fs.FileMode
	var noun string
	switch kind {
	case v1.HostPathUnset:
		return nil
	case v1.HostPathDirectory, v1.HostPathDirectoryOrCreate:
		want, noun = fs.ModeDir, "directory"
	case v1.HostPathFile, v1.HostPathFileOrCreate:
		noun = "file"
	case v1.HostPathSocket:
		want, noun = fs.ModeSocket, "socket file"
	case v1.HostPathCharDev:
		want, noun = fs.ModeDevice|fs.ModeCharDevice, "character device"
	case v1.HostPathBlockDev:
		want, noun = fs.ModeDevice, "block device"
	default:
		return fmt.Errorf("hostPath type %q is unknown; use Directory, DirectoryOrCreate, File, FileOrCreate, Socket, CharDevice or BlockDevice", kind)
	}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = create(path, kind); err == nil {
			info, err = os.Stat(path)
		}
	}
	if err != nil {
		return fmt.Errorf("hostPath type check failed: %s is not a %s: %w", path, noun, err)
	}
	if info.Mode().Type() != want {
		return fmt.Errorf("hostPath type check failed: %s is not a %s", path, noun)
	}
	return nil
}

//nolint:gosec // The modes are those that the API documents.
func create(path string, kind v1.HostPathType) error {
	switch kind {
	case v1.HostPathDirectoryOrCreate:
		return os.MkdirAll(path, 0o755)
	case v1.HostPathFileOrCreate:
		f, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o644)
		if err != nil {
			return err
		}
		return f.Close()
	default:
		return fs.ErrNotExist
	}
}

// Unpublish implements [volume.Plugin].
func (Plugin) Unpublish(context.Context, volume.Ref) error { return nil }

// Inspect implements [volume.Plugin].
func (Plugin) Inspect(ref volume.Ref, _ mounts.Table) volume.Found { return volume.Found{Ref: ref} }

// Measure implements [volume.Plugin]. A path on the node has no figures of its own.
func (Plugin) Measure(context.Context, *volume.Spec) (*volume.Usage, error) { return nil, nil }
