// Package local is the volume plugin for local PersistentVolumes: a folder on the node,
// or a disk that is used raw or is formatted on first use.
package local

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"
	"k8s.io/utils/ptr"

	"deckhand/internal/fdlimit"
	"deckhand/internal/mountid"
	"deckhand/volumemanager/internal/blockdev"
	"deckhand/volumemanager/internal/expansion"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/usage"
	"deckhand/volumemanager/internal/volume"
)

// claimPatience is how long a pod's start waits for the API server to record an expansion.
const claimPatience = 5 * time.Second

// Plugin serves local volumes.
type Plugin struct {
	Root     volume.Root
	Events   volume.Recorder
	Expander *expansion.Expander
}

// globalMountPath returns where a volume's disk is mounted once for all pods.
func (p Plugin) globalMountPath(name string) string {
	return p.Root.Join("plugins", "kubernetes.io", "local-volume", "mounts", name)
}

// mapDir returns the folder of a raw block volume's bind mounts, one for each pod.
func (p Plugin) mapDir(name string) string {
	return p.Root.Join("plugins", string(volume.Local), "volumeDevices", name)
}

// isDisk reports whether a volume's path is a block device rather than a folder.
func isDisk(spec *volume.Spec) (bool, error) {
	path := spec.PV.Spec.Local.Path
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return false, fmt.Errorf("local path of PersistentVolume %q: %w", spec.PV.Name, err)
	case info.Mode().Type() == fs.ModeDevice:
		return true, nil
	case spec.Ref.Block:
		return false, fmt.Errorf("local path %s is not a block device, which volumeMode Block needs", path)
	case !info.IsDir():
		return false, fmt.Errorf("local path %s is neither a directory nor a block device", path)
	}
	return false, nil
}

// hasDisk is isDisk for a volume with a file system. A disk that is mounted no longer needs its name.
func (p Plugin) hasDisk(spec *volume.Spec) (bool, error) {
	if mounted, err := mountid.IsMountPoint(p.globalMountPath(spec.Ref.Name)); mounted || err != nil {
		return mounted, err
	}
	return isDisk(spec)
}

// Stage implements [volume.Stager]. Only a disk that holds nothing is formatted.
func (p Plugin) Stage(_ context.Context, spec *volume.Spec) error {
	if spec.Ref.Block {
		return nil
	}
	disk, err := p.hasDisk(spec)
	if err != nil || !disk {
		return volume.NoEffect(err)
	}
	source := spec.PV.Spec.Local
	target := p.globalMountPath(spec.Ref.Name)
	return mounts.Ensure(target, func() error {
		formatter := mountutils.NewSafeFormatAndMount(mounts.Command(), exec.New())
		return formatter.FormatAndMount(source.Path, target, cmp.Or(ptr.Deref(source.FSType, ""), "ext4"), options(spec))
	})
}

func options(spec *volume.Spec) []string {
	list := slices.Clone(spec.PV.Spec.MountOptions)
	if spec.ReadOnly {
		list = append(list, "ro")
	}
	return list
}

// Unstage implements [volume.Stager].
func (p Plugin) Unstage(_ context.Context, ref volume.Ref) error {
	p.Expander.Forget(ref)
	if !ref.Block {
		return mounts.CleanupMountPoint(p.globalMountPath(ref.Name))
	}
	leftovers, err := volume.List(p.mapDir(ref.Name))
	for _, uid := range leftovers {
		err = cmp.Or(err, blockdev.Unmap(filepath.Join(p.mapDir(ref.Name), uid)))
	}
	return cmp.Or(err, volume.Remove(p.mapDir(ref.Name)))
}

// Staged implements [volume.Stager].
func (p Plugin) Staged() ([]volume.Reconstructed, error) {
	var found []volume.Reconstructed
	for dir, block := range map[string]bool{p.globalMountPath(""): false, p.mapDir(""): true} {
		names, err := volume.List(dir)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			found = append(found, volume.Reconstructed{Ref: volume.Ref{Kind: volume.Local, Name: name, Block: block, Shared: true}})
		}
	}
	return found, nil
}

// Locate implements [volume.Plugin].
func (p Plugin) Locate(spec *volume.Spec) volume.Location {
	return volume.Location{Path: p.Root.Mount(spec.Ref), Relabel: !spec.ReadOnly}
}

// Publish implements [volume.Plugin]. It also expands a volume that has grown.
func (p Plugin) Publish(ctx context.Context, spec *volume.Spec, refresh bool) (volume.PublishResult, error) {
	if refresh {
		p.expand(ctx, spec)
		return volume.PublishResult{}, nil
	}
	result, err := p.publish(spec)
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, claimPatience)
		defer cancel()
		p.expand(ctx, spec)
	}
	return result, err
}

func errNotMounted(spec *volume.Spec, path string) error {
	return fmt.Errorf("disk %s is no longer mounted at %s", spec.PV.Spec.Local.Path, path)
}

// mapDisk gives a pod a raw disk. Names under /dev/disk move, so a pod that has a disk keeps it until the machine restarts.
func (p Plugin) mapDisk(spec *volume.Spec) error {
	link, mapped := p.Root.Mount(spec.Ref), filepath.Join(p.mapDir(spec.Ref.Name), string(spec.Ref.Pod))
	held, err := mountid.IsMountPoint(mapped)
	if err != nil {
		return err
	}
	if _, err := os.Readlink(link); !held || errors.Is(err, fs.ErrNotExist) {
		if _, err := isDisk(spec); err != nil {
			return volume.NoEffect(err)
		}
		device, err := filepath.EvalSymlinks(spec.PV.Spec.Local.Path)
		if err != nil {
			return err
		}
		if err := blockdev.Link(device, link); err != nil {
			return err
		}
	}
	if held {
		same, err := blockdev.Same(link, mapped)
		if err != nil {
			return err
		}
		if !same {
			return fmt.Errorf("the pod's disk %s has been unplugged or replaced; check that this name leads to the right disk, and delete the pod",
				spec.PV.Spec.Local.Path)
		}
	}
	return blockdev.Map(link, mapped)
}

func (p Plugin) publish(spec *volume.Spec) (volume.PublishResult, error) {
	if spec.Ref.Block {
		return volume.PublishResult{}, p.mapDisk(spec)
	}
	disk, err := p.hasDisk(spec)
	if err != nil {
		return volume.PublishResult{}, volume.NoEffect(err)
	}
	source := spec.PV.Spec.Local.Path
	target := p.Root.Mount(spec.Ref)
	if disk {
		source = p.globalMountPath(spec.Ref.Name)
		if mounted, _ := mountid.IsMountPoint(source); !mounted {
			return volume.PublishResult{}, volume.NoEffect(errNotMounted(spec, source))
		}
	}
	err = mounts.Ensure(target, func() error {
		if len(options(spec)) == 0 {
			return mounts.Bind(source, target)
		}
		if err := mounts.Command().Mount(source, target, "", append(options(spec), "bind")); err != nil {
			_ = mounts.Unmount(target) // Options come in a second step; the retry must not find a mount without them.
			return err
		}
		return nil
	})
	if err != nil {
		return volume.PublishResult{}, err
	}
	apply, err := p.needsFSGroup(spec)
	return volume.PublishResult{NeedsFSGroup: apply}, err
}

// needsFSGroup reports whether the pod's fsGroup is to be applied. While another pod has
// the volume mounted it is not, since that pod's files must not change, and a different
// group gets a warning event.
func (p Plugin) needsFSGroup(spec *volume.Spec) (bool, error) {
	if spec.ReadOnly || spec.FSGroup() == nil {
		return false, nil
	}
	pods, err := volume.List(p.Root.Pod(""))
	if err != nil {
		return false, err
	}
	for _, uid := range pods {
		other := spec.Ref
		other.Pod = types.UID(uid)
		mounted, err := mountid.IsMountPoint(p.Root.Mount(other))
		if fdlimit.Reached(err) {
			return false, err
		}
		if mounted && other != spec.Ref {
			var root unix.Stat_t
			if unix.Stat(p.Root.Mount(spec.Ref), &root) == nil && int64(root.Gid) != *spec.FSGroup() {
				p.Events.Event(spec.Pod, v1.EventTypeWarning, "AlreadyMountedVolume", fmt.Sprintf(
					"Volume %q is in use by another pod and has group %d, so fsGroup %d is not applied", spec.Ref.Name, root.Gid, *spec.FSGroup()))
			}
			return false, nil
		}
	}
	return true, nil
}

// Unpublish implements [volume.Plugin].
func (p Plugin) Unpublish(_ context.Context, ref volume.Ref) error {
	if !ref.Block {
		return mounts.CleanupMountPoint(p.Root.Mount(ref))
	}
	if err := blockdev.Unmap(filepath.Join(p.mapDir(ref.Name), string(ref.Pod))); err != nil {
		return err
	}
	return volume.Remove(p.Root.Mount(ref))
}

// Reconstruct implements [volume.Plugin].
func (p Plugin) Reconstruct(ref volume.Ref, table mounts.Table) volume.Reconstructed {
	ref.Shared = true
	return volume.Reconstructed{Ref: ref, Intact: !ref.Block && table.At(p.Root.Mount(ref)) != nil}
}

// Measure implements [volume.Plugin].
func (p Plugin) Measure(_ context.Context, spec *volume.Spec) (*volume.Usage, error) {
	if spec.Ref.Block {
		return usage.Device(p.Root.Mount(spec.Ref))
	}
	return usage.FileSystem(p.Root.Mount(spec.Ref))
}
