package volumemanager

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/nfs"
	"deckhand/volumemanager/internal/subpath"
	"deckhand/volumemanager/internal/volume"
)

// startOperationLocked runs work in a goroutine as the volume's one operation, as
// the kubelet's operation executor does. Afterwards it takes the lock, calls
// finishLocked to update the actual state, and reconciles the volume again.
//
// description is what people see while it runs, and metricName is its name for
// [Options.OnOperation].
func (m *Manager) startOperationLocked(v *nodeVolume, description, metricName string,
	work func(context.Context) error, finishLocked func(err error, began time.Time),
) {
	v.operation = description
	ctx := m.ctx
	ref := v.ref
	began := time.Now()
	m.goroutines.Go(func() {
		err := work(ctx)
		if m.options.OnOperation != nil {
			plugin := ref.Kind.PluginName()
			if ref.Driver != "" {
				plugin += ":" + ref.Driver
			}
			m.options.OnOperation(plugin, metricName, time.Since(began), err)
		}

		m.mu.Lock()
		defer m.mu.Unlock()
		v.operation = ""
		finishLocked(err, began)
		for _, mt := range v.mounts {
			mt.pod.changed.Fire()
		}
		m.reconcileLocked(v)
	})
}

// stateAfterFailure returns the state that a failed MountDevice or MountVolume
// leaves. Unless the call certainly had no effect, it must be undone later.
func stateAfterFailure(before State, err error) State {
	if before == Unmounted && !volume.HadNoEffect(err) {
		return Uncertain
	}
	return before
}

// mountDeviceLocked starts MountDevice, which stages a volume for all pods. For
// a CSI volume that is NodeStageVolume.
func (m *Manager) mountDeviceLocked(first *mount) {
	v := first.volume
	if v.staging == Unmounted {
		v.mountContext = first.wantedContext
	}
	spec := first.pluginSpec()
	v.retry.beginAttempt()
	stage := func(ctx context.Context) error { return m.stagers[v.ref.Kind].Stage(ctx, spec) }
	m.startOperationLocked(v, "staging", "mount_device", stage, func(err error, began time.Time) {
		if err == nil {
			v.staging = Mounted
			v.retry = retry{}
			return
		}
		v.staging = stateAfterFailure(v.staging, err)
		report := v.retry.recordFailure(err, began)
		if report {
			for _, mt := range v.mounts {
				m.reportMountFailureLocked(mt, "MountDevice", err)
			}
		}
	})
}

// unmountDeviceLocked starts UnmountDevice, which unstages a volume that no pod
// has; see [shouldUnstage]. For a CSI volume that is NodeUnstageVolume, in
// [csi.Plugin.Unstage]. The volume is reported in use until this has succeeded.
func (m *Manager) unmountDeviceLocked(v *nodeVolume) {
	v.retry.beginAttempt()
	unstage := func(ctx context.Context) error { return m.stagers[v.ref.Kind].Unstage(ctx, v.ref) }
	m.startOperationLocked(v, "unstaging", "unmount_device", unstage, func(err error, began time.Time) {
		if err == nil {
			v.staging = Unmounted
			v.retry = retry{}
			return
		}
		v.staging = Uncertain
		report := v.retry.recordFailure(err, began)
		if report && m.runningLocked() {
			klog.FromContext(m.ctx).Info("Cannot unstage a volume yet", "plugin", v.ref.Kind, "volume", v.ref.Name+v.ref.Handle, "cause", err)
		}
	})
}

// mountVolumeLocked starts MountVolume, which sets a volume up in one pod's
// folder or refreshes it there. For a CSI volume that is NodePublishVolume.
func (m *Manager) mountVolumeLocked(mt *mount) {
	spec := mt.pluginSpec()
	plugin := m.plugins[mt.ref.Kind]
	refresh := mt.state == Mounted
	// The other kinds apply the fsGroup themselves, or never get it.
	mayNeedFSGroup := !mt.usable && spec.FSGroup() != nil && (mt.ref.Kind == volume.CSI || mt.ref.Kind == volume.Local)
	mt.operation = "mounting"
	mt.stale = false
	mt.retry.beginAttempt()

	var result volume.PublishResult
	publish := func(ctx context.Context) (err error) {
		if mayNeedFSGroup {
			if err := volume.Touch(m.fsGroupMarker(spec.Ref)); err != nil {
				return volume.NoEffect(err)
			}
		}
		result, err = plugin.Publish(ctx, spec, refresh)
		if err == nil && mayNeedFSGroup && !result.NeedsFSGroup {
			err = volume.Remove(m.fsGroupMarker(spec.Ref))
		}
		return err
	}
	m.startOperationLocked(mt.volume, "mounting", "volume_mount", publish, func(err error, began time.Time) {
		mt.foundReadOnly = mt.foundReadOnly || result.FoundReadOnly
		if err == nil && mayNeedFSGroup && result.NeedsFSGroup {
			m.applyFSGroupLocked(mt, plugin.Locate(spec).Path)
			return
		}
		mt.refreshAt = result.RefreshAt
		mt.usable = mt.usable || result.Usable
		m.finishMountLocked(mt, err, began)
	})
}

// finishMountLocked records the end of MountVolume, or of the fsGroup change after it.
func (m *Manager) finishMountLocked(mt *mount, err error, began time.Time) {
	mt.operation = ""
	if err == nil {
		mt.state = Mounted
		mt.usable = true
		mt.retry = retry{}
		return
	}
	mt.state = stateAfterFailure(mt.state, err)
	report := mt.retry.recordFailure(err, began)
	if report {
		m.reportMountFailureLocked(mt, "SetUp", err)
	}
}

// unmountVolumeLocked starts UnmountVolume, which removes a volume from the folder
// of a released pod. For a CSI volume that is NodeUnpublishVolume.
func (m *Manager) unmountVolumeLocked(mt *mount) {
	mt.operation = "unmounting"
	mt.usable = false
	mt.retry.beginAttempt()
	unpublish := func(ctx context.Context) error {
		if mt.ref.Kind == volume.NFS {
			return m.tearDownNFS(ctx, mt)
		}
		return m.tearDown(ctx, mt)
	}
	m.startOperationLocked(mt.volume, "unmounting", "volume_unmount", unpublish, func(err error, began time.Time) {
		mt.operation = ""
		if err == nil {
			mt.state = Unmounted
			mt.volume.retry.resetBackoff()
			return
		}
		mt.state = Uncertain
		m.recordUnmountFailureLocked(mt, err, began)
	})
}

func (m *Manager) recordUnmountFailureLocked(mt *mount, err error, began time.Time) {
	report := mt.retry.recordFailure(err, began)
	if report && m.runningLocked() {
		klog.FromContext(m.ctx).Info("Cannot unmount a volume yet", "podUID", mt.ref.Pod, "volume", mt.ref.Name, "cause", err)
	}
}

// tearDown removes a mount's subPaths, and then the mount.
func (m *Manager) tearDown(ctx context.Context, mt *mount) error {
	mt.subPathsMu.Lock()
	err := subpath.Clean(m.root.SubPaths(mt.ref))
	mt.subPathsMu.Unlock()
	if err != nil {
		return err
	}
	if plugin, ok := m.plugins[mt.ref.Kind]; ok {
		return plugin.Unpublish(ctx, mt.ref)
	}
	return m.tearDownUnsupported(mt.ref)
}

// tearDownNFS is [Manager.tearDown] for a mount whose server may be dead.
func (m *Manager) tearDownNFS(ctx context.Context, mt *mount) error {
	began := time.Now()
	return nfs.Teardown{
		Root: m.root, Ref: mt.ref,
		Unmount: func() error { return m.tearDown(ctx, mt) },
		Released: func() []volume.Ref {
			m.mu.Lock()
			defer m.mu.Unlock()
			return m.actual.releasedMounts()
		},
		Waiting: func(cause error) {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.recordUnmountFailureLocked(mt, cause, began)
			mt.pod.changed.Fire()
		},
	}.Run(ctx)
}

// tearDownUnsupported removes a volume that a kubelet set up, of a kind that has
// no plugin here, such as iSCSI.
//
// The kubelet's global mount of the disk is unmounted first. Otherwise it would
// keep the file system open while another node mounts it. Other pods' bind mounts
// do not depend on the global one.
func (m *Manager) tearDownUnsupported(ref volume.Ref) error {
	path := m.root.Mount(ref)
	if ref.Kind == gitRepo {
		return mounts.UnmountAndDeleteTree(path)
	}
	table, err := mounts.Read()
	if err != nil {
		return err
	}
	for _, plugin := range []string{"iscsi", "fc", "flexvolume"} {
		for _, point := range table.ReferencesBelow(path, m.root.Join("plugins", "kubernetes.io", plugin)) {
			if err := mounts.Unmount(point); err != nil {
				return err
			}
		}
	}
	return mounts.CleanupMountPoint(path)
}

// reportMountFailureLocked reports a failed step of a set-up, if the pod still wants the mount.
func (m *Manager) reportMountFailureLocked(mt *mount, step string, err error) {
	switch {
	case !mt.desired():
	case mt.ref.Block:
		m.reportFailureLocked(mt.pod, "FailedMapVolume", "MapVolume."+step, mt.spec.Source.Name, err)
	default:
		m.reportFailureLocked(mt.pod, "FailedMount", "MountVolume."+step, mt.spec.Source.Name, err)
	}
}

// reportFailureLocked logs the failure of a pod's volume, and sends an event. The
// event begins as the kubelet's does, since runbooks and tests search for those words.
func (m *Manager) reportFailureLocked(p *desiredPod, reason, operation, name string, err error) {
	if !m.runningLocked() {
		return // The agent's exit has cancelled the operation.
	}
	logger := klog.FromContext(m.ctx).WithValues("pod", klog.KObj(p.object), "volume", name)
	// The deletion of a namespace takes kube-root-ca.crt from under each of its pods, which keep their files.
	if wanted := p.volumes[name]; apierrors.IsNotFound(err) && wanted != nil && wanted.usable() {
		logger.V(2).Info("Cannot refresh a volume, since its object is gone", "err", err)
	} else {
		logger.Error(err, "Cannot set up a volume")
	}
	m.options.Events.Event(p.object, v1.EventTypeWarning, reason, fmt.Sprintf("%s failed for volume %q : %v", operation, name, err))
}
