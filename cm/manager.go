package cm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/cm/internal/cgroup"
	"deckhand/cm/internal/device"
	"deckhand/cm/internal/dra"
	"deckhand/cm/internal/ledger"
	"deckhand/cm/internal/podresources"
	"deckhand/cm/internal/sockets"
	"deckhand/internal/simulated"
	"deckhand/internal/unixlisten"
)

// A Manager owns the resources of one node. It has no state of its own: its
// methods, in this file, manager_node.go and manager_pod.go, call on the parts
// that the package comment lists.
type Manager struct {
	config  *nodeConfig
	store   *store
	devices *device.Registry
	dra     *dra.Manager

	node        *nodeView
	admitter    *admitter
	allocator   *deviceAllocator
	claims      *claimPreparer
	containers  *containerTracker
	pool        *sharedPool
	cgroups     *cgroupManager
	resizer     *resizer
	status      *statusReporter
	checkpoints checkpoints
	adopter     *adopter
	publisher   *publisher

	sockets      sockets.Sockets
	podResources net.Listener // set by Start
}

// New reads the machine and checks the settings against it. It changes nothing.
func New(options Options) (*Manager, error) {
	return newManager(options, os.DirFS("/"), sockets.Host{})
}

// NewSimulated is New for this module's simulation, which runs in fake time.
// files stands in for the root folder, and holds sys and proc.
func NewSimulated(options Options, files fs.FS, host simulated.Machine) (*Manager, error) {
	return newManager(options, files, sockets.Simulated{Machine: host})
}

func newManager(options Options, files fs.FS, unixSockets sockets.Sockets) (*Manager, error) {
	saved, err := newCheckpoints(options.RootDir)
	if err != nil {
		return nil, err
	}
	config, err := newNodeConfig(options, files)
	if err != nil {
		return nil, err
	}
	shared := newStore(ledger.New(config.machine, config.cpus, config.memory, config.topology))
	onHealthChange := func() { notifyHealthChange(config, shared) }
	devices := device.NewRegistry(device.Options{
		Dir: options.DevicePluginDir, Sockets: unixSockets, Names: saved.pluginResources(), UnlessRequested: shared.unlessRequested,
		OnChange: func() {
			shared.devicesChanged.Fire()
			shared.changed.Fire()
			onHealthChange()
			options.OnChange()
		},
	})
	drivers := dra.New(dra.Options{
		API: options.Claims, Dir: saved.claimsDir(), BootID: saved.bootID,
		WatchHealth: options.Gate(healthGate), OnHealth: onHealthChange, OnCall: options.OnDriverCall,
	})

	node := &nodeView{store: shared, devices: devices, marker: saved.freshMachine()}
	admit := &admitter{config: config, store: shared, devices: devices, node: node}
	claims := &claimPreparer{store: shared, dra: drivers, events: options.Events, observe: options.OnClaims}
	pool := newSharedPool(config, shared)
	cgroups := &cgroupManager{config: config, store: shared, classLimits: map[v1.PodQOSClass]cgroup.Limits{}}
	resize := &resizer{config: config, store: shared, admitter: admit, cgroups: cgroups, checkpoints: saved}
	return &Manager{
		config: config, store: shared, devices: devices, dra: drivers, sockets: unixSockets,
		node: node, admitter: admit, claims: claims, pool: pool, cgroups: cgroups, resizer: resize, checkpoints: saved,
		allocator:  &deviceAllocator{config: config, store: shared, devices: devices, node: node},
		containers: &containerTracker{config: config, store: shared, devices: devices, dra: drivers},
		status:     &statusReporter{config: config, store: shared, devices: devices, dra: drivers},
		adopter:    &adopter{config: config, store: shared, claims: claims, resizer: resize},
		publisher:  &publisher{config: config, store: shared, devices: devices},
	}, nil
}

// Start learns what pods hold, from the checkpoints and from the runtime, for
// which it waits. Then it makes the node's cgroups and sockets. Only Capacity,
// Allocatable, Machine, Pools, Import, Inherit and CheckDevicePlugins may be
// called before it returns.
func (m *Manager) Start(ctx context.Context) error {
	if err := errors.Join(m.node.load(m.config.FreshMachine), m.checkpoints.restore(ctx, m.store), m.dra.Start(ctx)); err != nil {
		return err
	}
	if err := m.adopter.loadContainers(ctx); err != nil {
		return err
	}
	m.adopter.recoverDevices(ctx)
	if err := m.cgroups.start(ctx); err != nil {
		return fmt.Errorf("set up the node's cgroups: %w", err)
	}
	var assigned []v1.ResourceName
	m.store.with(func(st *state) { assigned = st.ledger.DeviceResources() })
	if len(assigned) > 0 {
		m.adopter.loadSandboxes(ctx)
	}
	if err := m.devices.Start(ctx, assigned); err != nil {
		return fmt.Errorf("listen for device plugins: %w", err)
	}
	m.config.OnChange()
	listener, err := m.sockets.Listen(ctx, filepath.Join(m.config.RootDir, "pod-resources", "kubelet.sock"), unixlisten.SharedDir)
	if err != nil {
		return fmt.Errorf("serve the pod resources API: %w", err)
	}
	m.podResources = listener
	return nil
}

// Run serves the sockets and keeps the shared CPUs and the QoS cgroups current
// until ctx ends. Its end changes nothing for running containers.
func (m *Manager) Run(ctx context.Context) error {
	defer m.cgroups.tree.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return m.devices.Run(ctx) })
	group.Go(func() error {
		return podresources.Serve(ctx, m.podResources, podresources.Source{
			Pods: func(match func(namespace, name string) bool) []podresources.Pod {
				return listPodResources(m.Overview().Pods, m.dra, match)
			},
			Inventory: m.devices.Inventory, CPUs: m.config.cpus.Assignable(), Memory: m.config.memory.Allocatable(),
		}, m.config.OnPodResourcesCall)
	})
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { m.dra.Run(ctx) })
	tasks.Go(func() { m.cgroups.enforceNodeAllocatable(ctx) })
	tasks.Go(func() { m.store.follow(ctx, "Could not update the QoS cgroups", m.cgroups.updateQOSCgroups) })
	tasks.Go(func() { m.store.follow(ctx, "Could not publish the CPU assignments", m.publisher.publishCPUs) })
	tasks.Go(func() { m.store.follow(ctx, "Could not publish the device assignments", m.publisher.publishDevices) })
	tasks.Go(func() { m.store.follow(ctx, "Could not remove the record of a fresh machine", m.node.removeMarker) })
	for ctx.Err() == nil {
		next := m.store.changed.Next()
		m.pool.startUpdates(ctx, &tasks)
		m.claims.startRepairs(ctx, &tasks)
		for uid := range m.store.takeChangedPods() {
			m.config.OnPodChange(uid)
		}
		select {
		case <-next:
		case <-ctx.Done():
		}
	}
	return group.Wait()
}

// SourcesReady says that every pod of the node has been admitted or adopted.
// Until then, nothing that depends on their sum is decided.
func (m *Manager) SourcesReady() {
	m.store.with(func(st *state) {
		st.sourcesReady = true
		m.resizer.retryPendingLocked(st)
	})
	m.store.changed.Fire()
}

// Import gives, before Start, what another agent assigned to a pod. It counts
// only if the pod has a running container and no checkpoint.
func (m *Manager) Import(uid types.UID, assignments []Assignment) {
	m.store.with(func(st *state) { st.imported[uid] = slices.Clone(assignments) })
}

// Inherit replaces, before Start, the checkpoints with the allocation of another
// agent that has run since they were written. Of pods that have neither a
// sandbox nor a container running, only the claims count. It can be repeated.
func (m *Manager) Inherit(ctx context.Context, allocation NodeAllocation) error {
	return m.checkpoints.inherit(ctx, m.config.Runtime, m.dra, allocation)
}
