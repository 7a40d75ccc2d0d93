package csi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/internal/mountid"
	"deckhand/internal/rmtree"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// Stage implements [volume.Stager] with NodeStageVolume. For a driver that does not
// stage, it only writes the volume's record, vol_data.json.
func (p *Plugin) Stage(ctx context.Context, spec *volume.Spec) error {
	ref := spec.Ref
	ctx, s, err := p.openSession(ctx, ref.Driver)
	if err != nil {
		return err
	}
	defer s.close()
	request := &csipb.NodeStageVolumeRequest{VolumeId: ref.Handle, StagingTargetPath: p.stagingPath(ref),
		VolumeCapability: p.capability(spec, s), VolumeContext: source(spec).VolumeAttributes}
	if s.stages() {
		request.PublishContext, err = p.publishContext(ctx, spec)
		if err != nil {
			return volume.NoEffect(err)
		}
		request.Secrets, err = p.secrets(ctx, spec, source(spec).NodeStageSecretRef)
		if err != nil {
			return volume.NoEffect(err)
		}
	}
	r := record{Driver: ref.Driver, Handle: ref.Handle, MountContext: spec.MountContext}
	if ref.Block {
		r.AttachmentID = p.attachmentID(ref)
		r.NodeName = p.NodeName
		r.Name = ref.Name
	}
	created, err := r.save(p.stagingRecordDir(ref))
	if err != nil || !s.stages() {
		return err
	}
	// The path is not examined first: it may be a dead mount that the driver can repair.
	if err := makeFolder(request.StagingTargetPath); err != nil {
		return err
	}
	_, err = s.NodeStageVolume(ctx, request)
	if err != nil && created && !mayStillBeRunning(err) && p.cleanupStaging(ctx, ref) == nil {
		err = volume.NoEffect(err)
	}
	return callError("NodeStageVolume", ref.Driver, err)
}

func makeFolder(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), volume.DirMode); err != nil {
		return err
	}
	if err := os.Mkdir(path, volume.DirMode); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

// Unstage implements [volume.Stager] with NodeUnstageVolume. The reconciler calls it, as
// the operation UnmountDevice, when no pod has the volume any more. Its success permits
// the cluster to detach the volume.
func (p *Plugin) Unstage(ctx context.Context, ref volume.Ref) error {
	if err := p.ensureUnused(ctx, ref); err != nil {
		return err
	}
	ctx, s, err := p.openSession(ctx, ref.Driver)
	if err != nil {
		return err
	}
	defer s.close()
	if s.stages() {
		_, err := s.NodeUnstageVolume(ctx, &csipb.NodeUnstageVolumeRequest{VolumeId: ref.Handle, StagingTargetPath: p.stagingPath(ref)})
		// NOT_FOUND is a failure too: the driver may still hold a session or a device
		// mapping, which no mount shows.
		if err != nil {
			return callError("NodeUnstageVolume", ref.Driver, err)
		}
	}
	return p.cleanupStaging(ctx, ref)
}

// ensureUnused makes sure that the volume is not in use in a way that the manager does
// not know of. It unpublishes what is left of a block volume, and fails for a file
// system that is still mounted elsewhere.
func (p *Plugin) ensureUnused(ctx context.Context, ref volume.Ref) error {
	if ref.Block {
		// A kubelet that was stopped midway can leave the volume published for a pod
		// whose folder has no link to it. Reconstruction does not find such a target.
		pods, err := volume.List(filepath.Join(p.pluginDir(devices, "publish"), ref.Name))
		for _, uid := range pods {
			ref.Pod = types.UID(uid)
			err = cmp.Or(err, p.Unpublish(ctx, ref))
		}
		return err
	}
	table, err := mounts.Read()
	if err != nil {
		return err
	}
	return p.checkNotMountedElsewhere(ref, table)
}

// checkNotMountedElsewhere fails while a mount, such as a backup tool's, shows the staged volume.
func (p *Plugin) checkNotMountedElsewhere(ref volume.Ref, table mounts.Table) error {
	path := p.stagingPath(ref)
	for _, point := range table.References(path) {
		if !strings.HasSuffix(point, p.Root.Below(path)) && !belongsToAnother(point, ref) {
			return fmt.Errorf("the volume is still mounted at %s; unmount that, so that it can be unstaged", point)
		}
	}
	return nil
}

// belongsToAnother reports whether point is the staging or target path of a
// different volume. Two volumes can be the same network share.
func belongsToAnother(point string, ref volume.Ref) bool {
	if name := filepath.Base(point); name != "mount" && name != "globalmount" {
		return false
	}
	r, err := loadRecord(filepath.Dir(point))
	return err == nil && (r.Driver != ref.Driver || r.Handle != ref.Handle)
}

// cleanupStaging removes the record and the folders of a volume that is not staged. It
// fails if the driver left a mount.
func (p *Plugin) cleanupStaging(ctx context.Context, ref volume.Ref) error {
	path := p.stagingPath(ref)
	dir := p.stagingRecordDir(ref)
	if mounted, err := mountid.IsMountPoint(path); err != nil {
		return err
	} else if mounted {
		return fmt.Errorf("driver %q left a mount at %s", ref.Driver, path)
	}
	p.Expander.Forget(ref)
	if err := removeEmpty(path); errors.Is(err, unix.ENOTEMPTY) {
		// The driver is done with it, so the volume may be detached all the same.
		klog.FromContext(ctx).Error(err, "Leaving files in a staging folder", "driver", ref.Driver)
		return volume.Remove(filepath.Join(dir, recordName))
	} else if err != nil {
		return err
	}
	if !ref.Block {
		return rmtree.Remove(dir)
	}
	if err := volume.Remove(p.pluginDir(devices, "publish", ref.Name), p.pluginDir(devices, ref.Name, "dev")); err != nil {
		return err
	}
	return cmp.Or(rmtree.Remove(dir), volume.Remove(filepath.Dir(dir)))
}

// removeEmpty removes a former mount point, and the empty folders that a driver left in it.
func removeEmpty(path string) error {
	if err := mounts.RemovePoint(path); !errors.Is(err, unix.ENOTEMPTY) {
		return err
	}
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		if entry.IsDir() {
			err = cmp.Or(err, removeEmpty(filepath.Join(path, entry.Name())))
		}
	}
	return cmp.Or(err, mounts.RemovePoint(path))
}
