package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"deckhand/internal/mountid"
	"deckhand/internal/rmtree"
	"deckhand/volumemanager/internal/blockdev"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

// Locate implements [volume.Plugin].
func (p *Plugin) Locate(spec *volume.Spec) volume.Location {
	if spec.Ref.Block {
		return volume.Location{Path: p.Root.Mount(spec.Ref), ReadOnly: spec.ReadOnly}
	}
	path := p.targetPath(spec.Ref)
	return volume.Location{Path: path, ReadOnly: spec.ReadOnly, Relabel: !spec.ReadOnly && spec.MountContext == ""}
}

// Publish implements [volume.Plugin] with NodePublishVolume. It also expands a volume
// that has grown.
func (p *Plugin) Publish(ctx context.Context, spec *volume.Spec, refresh bool) (volume.PublishResult, error) {
	publish := !refresh || ptr.Deref(driverSpec(spec).RequiresRepublish, false)
	grown := p.Expander.Due(spec)
	if !publish && !grown {
		return volume.PublishResult{}, nil
	}
	call, s, err := p.openSession(ctx, spec.Ref.Driver)
	if err != nil {
		return volume.PublishResult{}, err
	}
	defer s.close()
	// This comes after connecting, so that a driver which is not installed is reported as missing.
	if err := p.checkMode(spec); err != nil {
		return volume.PublishResult{}, volume.NoEffect(err)
	}
	result := volume.PublishResult{NeedsFSGroup: needsFSGroup(spec, s)}
	if publish {
		var readOnly bool
		readOnly, err = p.publish(call, s, spec)
		result.FoundReadOnly = spec.Ref.Block && readOnly && !spec.ReadOnly
	}
	if err == nil && grown {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		err = p.expand(call, s, spec)
	}
	return result, err
}

// checkMode refuses a volume whose lifecycle mode the driver does not declare. Above
// all, a driver that trusts an administrator's volume attributes must not get a pod's
// inline ones.
func (p *Plugin) checkMode(spec *volume.Spec) error {
	modes := driverSpec(spec).VolumeLifecycleModes
	if len(modes) == 0 {
		modes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent}
	}
	if mode := lifecycleMode(spec); p.Cluster != nil && !slices.Contains(modes, mode) {
		return fmt.Errorf("driver %q does not serve %s volumes; its CSIDriver object must list that mode in volumeLifecycleModes", spec.Ref.Driver, mode)
	}
	return nil
}

func lifecycleMode(spec *volume.Spec) storagev1.VolumeLifecycleMode {
	if spec.PV == nil {
		return storagev1.VolumeLifecycleEphemeral
	}
	return storagev1.VolumeLifecyclePersistent
}

// stagingPathToSend returns the staging path for a request, which is empty for a volume
// that is not staged.
func (p *Plugin) stagingPathToSend(ref volume.Ref, s *session) string {
	if !ref.Shared || !s.stages() {
		return ""
	}
	return p.stagingPath(ref)
}

// publish returns the readonly field of the call that the driver accepted.
func (p *Plugin) publish(ctx context.Context, s *session, spec *volume.Spec) (readOnly bool, err error) {
	ref := spec.Ref
	request := &csipb.NodePublishVolumeRequest{VolumeId: ref.Handle, StagingTargetPath: p.stagingPathToSend(ref, s),
		TargetPath: p.targetPath(ref), VolumeCapability: p.capability(spec, s), Readonly: spec.ReadOnly}
	request.PublishContext, err = p.publishContext(ctx, spec)
	if err != nil {
		return false, volume.NoEffect(err)
	}
	request.Secrets, err = p.secrets(ctx, spec, source(spec).NodePublishSecretRef)
	if err != nil {
		return false, volume.NoEffect(err)
	}
	request.VolumeContext, err = p.volumeContext(ctx, spec)
	if err != nil {
		return false, volume.NoEffect(err)
	}
	moveTokensToSecrets(spec, request)
	created, err := p.recordTarget(spec)
	if err != nil {
		return false, err
	}
	_, err = s.NodePublishVolume(ctx, request)
	podWrites := !spec.ReadOnly || spec.KeptReadOnly
	if status.Code(err) == codes.AlreadyExists && !created && podWrites && source(spec).ReadOnly {
		// The target may date from when csi.readOnly set this field, and the mount table does
		// not always tell: a raw device hides it, and a read-only disk is mounted so either way.
		request.Readonly = !request.Readonly
		_, err = s.NodePublishVolume(ctx, request)
	}
	if err != nil {
		if created && !mayStillBeRunning(err) && p.cleanupTarget(ref) == nil {
			err = volume.NoEffect(err)
		}
		return false, callError("NodePublishVolume", ref.Driver, err)
	}
	if ref.Block {
		return request.Readonly, blockdev.Map(request.TargetPath, p.mapPath(ref))
	}
	return request.Readonly, nil
}

// recordTarget writes into the pod's folder what reconstruction needs to find the mount:
// its record, or for a block volume its link. It reports whether that is new.
func (p *Plugin) recordTarget(spec *volume.Spec) (created bool, err error) {
	ref := spec.Ref
	if !ref.Block {
		return record{AttachmentID: p.attachmentID(ref), Driver: ref.Driver, NodeName: p.NodeName, Name: ref.Name,
			Handle: ref.Handle, Mode: lifecycleMode(spec), MountContext: spec.MountContext}.save(p.Root.Mount(ref))
	}
	created = !volume.Exists(p.Root.Mount(ref))
	if err := os.MkdirAll(filepath.Dir(p.targetPath(ref)), volume.DirMode); err != nil {
		return created, err
	}
	return created, blockdev.Link(p.targetPath(ref), p.Root.Mount(ref))
}

// Unpublish implements [volume.Plugin] with NodeUnpublishVolume.
func (p *Plugin) Unpublish(ctx context.Context, ref volume.Ref) error {
	target := p.targetPath(ref)
	if ref.Block {
		if err := blockdev.Unmap(p.mapPath(ref)); err != nil {
			return err
		}
	}
	if ref.Driver == "" { // Reconstruction may have failed to read a record that is there.
		r, err := loadRecord(p.mountRecordDir(ref))
		if err != nil && !errors.Is(err, errNoRecord) {
			return err
		}
		ref.Driver = r.Driver
		ref.Handle = r.Handle
	}
	if ref.Driver == "" {
		klog.FromContext(ctx).Info("Removing a CSI volume without its driver, since its record is lost", "path", target)
		if err := mounts.Unmount(target); err != nil {
			return err
		}
		return p.cleanupTarget(ref)
	}
	ctx, s, err := p.openSession(ctx, ref.Driver)
	if err != nil {
		return err
	}
	defer s.close()
	_, err = s.NodeUnpublishVolume(ctx, &csipb.NodeUnpublishVolumeRequest{VolumeId: ref.Handle, TargetPath: target})
	// After NOT_FOUND the mount table shows whether a file system is still published.
	// Nothing shows that for a raw device.
	if err != nil && (ref.Block || status.Code(err) != codes.NotFound) {
		return callError("NodeUnpublishVolume", ref.Driver, err)
	}
	return p.cleanupTarget(ref)
}

// cleanupTarget removes the record and the folder of a mount that is gone. It fails if
// the driver left a mount, and deletes none of the volume's files.
func (p *Plugin) cleanupTarget(ref volume.Ref) error {
	target := p.targetPath(ref)
	if mounted, err := mountid.IsMountPoint(target); err != nil {
		return err
	} else if mounted {
		return fmt.Errorf("driver %q left a mount at %s", ref.Driver, target)
	}
	if err := removeEmpty(target); err != nil {
		return err
	}
	return rmtree.Remove(p.Root.Mount(ref))
}
