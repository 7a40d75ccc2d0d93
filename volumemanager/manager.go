package volumemanager

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/opencontainers/selinux/go-selinux"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/internal/fdlimit"
	"deckhand/internal/sleep"
	"deckhand/volumemanager/internal/csi"
	"deckhand/volumemanager/internal/drivers"
	"deckhand/volumemanager/internal/emptydir"
	"deckhand/volumemanager/internal/expansion"
	"deckhand/volumemanager/internal/hostpath"
	"deckhand/volumemanager/internal/local"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/nfs"
	"deckhand/volumemanager/internal/projected"
	"deckhand/volumemanager/internal/resolve"
	"deckhand/volumemanager/internal/volume"
)

type (
	// Objects supplies Secrets, ConfigMaps and service account tokens.
	Objects = volume.Objects
	// Certificates supplies trust bundles and pods' certificates.
	Certificates = volume.Certificates
	// A Recorder sends events without blocking.
	Recorder = volume.Recorder
	// A Cluster is the API server, as far as volumes need it.
	Cluster = volume.Cluster
	// A Resource is one kind of object in a [Cluster].
	Resource[T any] = volume.Resource[T]
)

// Options are a manager's settings and dependencies. Cluster, Certificates and the
// On callbacks may be nil.
type Options struct {
	RootDir  string
	NodeName string
	Objects  Objects
	Cluster  *Cluster // nil with no cluster
	// ClaimsDir has, with no cluster, a folder NAMESPACE/NAME for each claim.
	ClaimsDir string
	Events    Recorder
	// Allocatable bounds the size of memory volumes. The downward API also shows it for
	// a container that has no limit.
	Allocatable func() v1.ResourceList
	// OnInUseChange is called when [Manager.VolumesInUse] has changed, to ask for a
	// write of the Node's status. It must neither block nor call the manager.
	OnInUseChange func()
	// OnOperation is called, for metrics, at the end of each "volume_mount",
	// "volume_unmount", "mount_device" and "unmount_device". It must not block.
	OnOperation func(plugin, operation string, took time.Duration, err error)
	// OnLabel is called, for metrics, at most once for each pod and CSI volume. It must neither
	// block nor call the manager.
	OnLabel func(LabelOutcome, *v1.PersistentVolume)
	// Certificates, if nil, makes the volumes that need it fail.
	Certificates Certificates
	// RefreshLimits honours a CSIDriver's nodeAllocatableUpdatePeriodSeconds.
	RefreshLimits bool
	// SELinuxMounts has no effect on a host without SELinux.
	SELinuxMounts SELinuxMounts
}

// A Manager manages the volumes of one node. It is safe for concurrent use.
//
// Its inputs are pods ([Manager.SetPod], [Manager.Release]), the Node
// ([Manager.ObserveNode]) and the registrations of CSI drivers. It acts only while
// [Manager.Run] runs.
type Manager struct {
	options    Options
	root       volume.Root
	plugins    map[volume.Kind]volume.Plugin
	stagers    map[volume.Kind]volume.Stager
	drivers    *drivers.Registry
	resolver   resolve.Resolver
	pins       projected.Pins
	diskSlots  chan struct{} // bounds the folders that are measured at once
	goroutines sync.WaitGroup
	shareMount func(dir string) error
	// seLinuxFileType is set by Start, and is empty on a host without SELinux.
	seLinuxFileType string

	// mu guards the fields below. It is never held across I/O.
	mu           sync.Mutex
	ctx          context.Context // Run's; nil before it
	desired      desiredStateOfWorld
	actual       actualStateOfWorld
	lastDeferral time.Time // the latest deferredUntil of any mount
}

// New returns a manager. It touches nothing.
func New(options Options) *Manager { return newManager(options, drivers.DialSocket, mounts.Share) }

func newManager(options Options, dial drivers.Dialer, shareMount func(dir string) error) *Manager {
	m := &Manager{
		options:    options,
		root:       volume.Root(options.RootDir),
		shareMount: shareMount,
		diskSlots:  make(chan struct{}, 2),
		desired:    desiredStateOfWorld{pods: map[types.UID]*desiredPod{}},
		actual:     actualStateOfWorld{volumes: map[volume.Ref]*nodeVolume{}, podMounts: map[*desiredPod][]*mount{}},
	}
	m.drivers = drivers.New(options.Cluster, options.NodeName, dial, m.driverRegistered)
	m.resolver = resolve.Resolver{Cluster: options.Cluster, ClaimsDir: options.ClaimsDir, Node: m.lastNode, PodHasVolume: m.podHasVolume, CheckDriver: m.drivers.Check}

	emptyDirPlugin := emptydir.Plugin{Root: m.root, Allocatable: options.Allocatable}
	projectedPlugin := projected.Plugin{Plugin: emptyDirPlugin, Objects: options.Objects, Certificates: options.Certificates,
		Pins: &m.pins, Quota: &projected.Quota{}}
	expander := &expansion.Expander{NodeName: options.NodeName, Cluster: options.Cluster, Events: options.Events}
	localPlugin := local.Plugin{Root: m.root, Events: options.Events, Expander: expander}
	csiPlugin := &csi.Plugin{Root: m.root, NodeName: options.NodeName, Cluster: options.Cluster, Objects: options.Objects,
		Expander: expander, Connect: m.drivers.Connect}
	m.plugins = map[volume.Kind]volume.Plugin{
		volume.EmptyDir: emptyDirPlugin, volume.HostPath: hostpath.Plugin{}, volume.NFS: nfs.Plugin{Root: m.root},
		volume.ConfigMap: projectedPlugin, volume.Secret: projectedPlugin, volume.DownwardAPI: projectedPlugin, volume.Projected: projectedPlugin,
		volume.Local: localPlugin, volume.CSI: csiPlugin,
	}
	m.stagers = map[volume.Kind]volume.Stager{volume.Local: localPlugin, volume.CSI: csiPlugin}
	return m
}

// Start prepares the root folder, and rebuilds the actual state. It needs no
// API server, and must come before all other calls.
func (m *Manager) Start(ctx context.Context) error {
	m.seLinuxFileType = hostFileType()
	for {
		err := m.tryStart(ctx)
		if !fdlimit.Reached(err) {
			return err
		}
		klog.FromContext(ctx).Error(err, "Cannot look for volumes yet; trying again")
		if !sleep.For(ctx, time.Second) {
			return ctx.Err()
		}
	}
}

func (m *Manager) tryStart(ctx context.Context) error {
	for _, name := range []string{"pods", "plugins", "plugins_registry", "pod-resources"} {
		dir := m.root.Join(name)
		if err := os.MkdirAll(dir, volume.DirMode); err != nil {
			return err
		}
		if name != "pods" && selinux.GetEnabled() { // Drivers' containers make their sockets there.
			if err := selinux.SetFileLabel(dir, "system_u:object_r:container_file_t:s0"); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot set an SELinux label, so plugins may be denied the folder", "path", dir)
			}
		}
	}
	if err := m.shareMount(m.options.RootDir); err != nil {
		return fmt.Errorf("make the root folder a shared mount: %w", err)
	}
	return m.reconstruct()
}

// exitTimeout bounds Run's wait for operations that are stuck in the kernel, on a dead mount.
const exitTimeout = 2 * time.Second

// Run reconciles until ctx ends. It returns once its operations have ended, or after
// exitTimeout if some cannot be interrupted.
func (m *Manager) Run(ctx context.Context) error {
	m.mu.Lock()
	m.ctx = ctx
	m.goroutines.Go(func() { m.drivers.Run(ctx) })
	if m.options.RefreshLimits {
		m.goroutines.Go(func() { m.drivers.RefreshLimits(ctx) })
	}
	for _, p := range m.desired.pods {
		m.populateLocked(p)
	}
	m.reconcileAllLocked()
	m.mu.Unlock()

	<-ctx.Done()
	m.mu.Lock() // Whoever takes the lock after this starts no goroutine or timer.
	for _, v := range m.actual.volumes {
		v.setTimer(time.Time{}, nil)
	}
	m.mu.Unlock()
	ended := make(chan struct{})
	go func() { m.goroutines.Wait(); close(ended) }()
	select {
	case <-ended:
	case <-time.After(exitTimeout):
	}
	return nil
}

// runningLocked reports whether Run is running, so that goroutines may be started.
func (m *Manager) runningLocked() bool { return m.ctx != nil && m.ctx.Err() == nil }

// A PluginHandler takes the registrations of one type of plugin.
type PluginHandler interface {
	Register(ctx context.Context, name, endpoint, socket string, versions []string) error
	Deregister(name, endpoint, socket string)
}

// CSIHandler returns the plugin watcher's handler for CSI drivers.
func (m *Manager) CSIHandler() PluginHandler { return m.drivers }

// driverRegistered retries at once everything that may have been waiting for a driver.
func (m *Manager) driverRegistered(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.actual.volumes {
		if v.ref.Driver != name {
			continue
		}
		v.retry.resetBackoff()
		for _, mt := range v.mounts {
			mt.retry.resetBackoff()
			if !mt.usable { // The driver's CSIDriver object may be new too.
				mt.pod.repeatLookups()
				mt.pod.changed.Fire()
			}
		}
		m.reconcileLocked(v)
	}
}
