package device

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/opencontainers/selinux/go-selinux"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"deckhand/cm/internal/sockets"
	"deckhand/internal/record"
	"deckhand/internal/unixgrpc"
	"deckhand/internal/unixlisten"
)

const (
	connectTimeout = 10 * time.Second
	// capacityGrace is how long a resource keeps its capacity without a plugin.
	capacityGrace = 5 * time.Minute
	// maxResources bounds the names that plugins add to the Node, whose status has to stay writable.
	maxResources = 1000
	// maxRegistrations bounds the plugins of one resource. A rollout needs two.
	maxRegistrations = 8
)

// Options configure a [Registry]. Its callbacks are called with no lock held.
type Options struct {
	Dir     string // of kubelet.sock
	Sockets sockets.Sockets
	// Names remembers which resources come from plugins, so that after a
	// restart they are not taken for ones that are admitted by count.
	Names record.File[[]v1.ResourceName]
	// OnChange hears of each change of the inventory.
	OnChange func()
	// UnlessRequested calls forget unless a pod of the node may request the resource.
	UnlessRequested func(name v1.ResourceName, forget func())
}

// A Registry knows the device plugins of the node.
type Registry struct {
	options   Options
	listener  net.Listener
	listening atomic.Bool

	saving sync.Mutex // orders writes of names
	saved  []v1.ResourceName

	mu        sync.Mutex
	plugins   map[v1.ResourceName][]*plugin // oldest first
	inventory Inventory
	expiries  map[v1.ResourceName]*time.Timer // ends capacityGrace, for each resource without a plugin
	closed    bool
	watchers  sync.WaitGroup
}

// A plugin is one registration.
type plugin struct {
	api.DevicePluginClient
	endpoint string
	socket   string // that pluginwatcher found; empty if it came by kubelet.sock
	options  *api.DevicePluginOptions
	stop     context.CancelFunc

	// These are guarded by the registry's lock.
	list     List // what it last said
	replaced bool // by a registration of the same endpoint
}

func (p *plugin) present() bool { return p.list.Presence == Present }

// servingLocked returns the newest of a resource's plugins that has listed its devices and is still there, or nil.
func (r *Registry) servingLocked(name v1.ResourceName) *plugin {
	for _, p := range slices.Backward(r.plugins[name]) {
		if p.present() {
			return p
		}
	}
	return nil
}

// makeRoomLocked drops what the registration next replaces. Two streams to one
// plugin will not do, since a plugin may send each change of health on only one.
func (r *Registry) makeRoomLocked(name v1.ResourceName, next *plugin) {
	serving := r.servingLocked(name)
	for _, p := range r.plugins[name] {
		p.replaced = p.endpoint == next.endpoint
	}
	r.dropLocked(name, func(p *plugin) bool { return p.replaced })
	if serving != nil && r.servingLocked(name) == nil {
		next.list = serving.list // The only one that worked has registered again. Its list stands until it sends another.
	}
	if all := r.plugins[name]; len(all) >= maxRegistrations {
		spare := all[max(0, slices.IndexFunc(all, func(p *plugin) bool { return !p.present() }))]
		r.dropLocked(name, func(p *plugin) bool { return p == spare })
	}
}

// dropLocked hangs up on those of a resource's plugins that match.
func (r *Registry) dropLocked(name v1.ResourceName, matches func(*plugin) bool) {
	r.plugins[name] = slices.DeleteFunc(r.plugins[name], func(p *plugin) bool {
		if !matches(p) {
			return false
		}
		p.stop()
		return true
	})
	if len(r.plugins[name]) == 0 {
		delete(r.plugins, name)
	}
}

// NewRegistry returns a registry that knows no plugin yet.
func NewRegistry(options Options) *Registry {
	return &Registry{options: options, plugins: map[v1.ResourceName][]*plugin{}, expiries: map[v1.ResourceName]*time.Timer{}}
}

// Start expects the resources of the last run and those in held, and opens
// kubelet.sock. It removes the plugins' sockets, which tells them to register.
func (r *Registry) Start(ctx context.Context, held []v1.ResourceName) error {
	names, err := r.loadNames(ctx)
	if err != nil {
		return err
	}
	r.mu.Lock()
	for _, name := range slices.Concat(names, held) {
		if _, known := r.inventory[name]; !known {
			r.setListLocked(name, List{Presence: Expected})
			r.expireLaterLocked(ctx, name)
		}
	}
	r.mu.Unlock()
	r.saveNames(ctx)

	entries, err := os.ReadDir(r.options.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if entry.Type()&fs.ModeSocket != 0 {
			if err := os.Remove(filepath.Join(r.options.Dir, entry.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	r.listener, err = r.options.Sockets.Listen(ctx, r.socket(), func(dir string) error { return makeDir(klog.FromContext(ctx), dir) })
	r.listening.Store(err == nil)
	return err
}

func (r *Registry) socket() string {
	return filepath.Join(r.options.Dir, filepath.Base(api.KubeletSocket))
}

// makeDir makes the plugins' folder, with the label that lets their containers write there.
func makeDir(logger klog.Logger, dir string) error {
	if err := unixlisten.SharedDir(dir); err != nil || !selinux.GetEnabled() {
		return err
	}
	if err := selinux.SetFileLabel(dir, "system_u:object_r:container_file_t:s0"); err != nil {
		logger.Error(err, "Cannot set an SELinux label, so device plugins may be denied the folder", "path", dir)
	}
	return nil
}

// Check fails if kubelet.sock has gone since Start, and cannot be restored.
func (r *Registry) Check() error {
	if !r.listening.Load() {
		return nil
	}
	if listener, ok := r.listener.(*unixlisten.Listener); ok {
		if err := listener.Check(); err != nil {
			return fmt.Errorf("device plugins cannot register: %w", err)
		}
	}
	return nil
}

// Run serves kubelet.sock until ctx ends, then hangs up on all plugins.
func (r *Registry) Run(ctx context.Context) error {
	err := unixgrpc.Serve(ctx, r.listener, func(s *grpc.Server) { api.RegisterRegistrationServer(s, registrar{registry: r}) })
	r.mu.Lock()
	r.closed = true
	for name := range r.plugins {
		r.dropLocked(name, func(*plugin) bool { return true })
	}
	for _, timer := range r.expiries {
		timer.Stop()
	}
	r.mu.Unlock()
	r.watchers.Wait()
	return err
}

// Inventory returns the devices as they are now.
func (r *Registry) Inventory() Inventory {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.inventory
}

// setListLocked replaces the inventory with a copy, since callers keep the old one.
func (r *Registry) setListLocked(name v1.ResourceName, list List) {
	next := Inventory{}
	maps.Copy(next, r.inventory)
	next[name] = list
	r.inventory = next
}

// A registrar serves the Registration service on kubelet.sock.
type registrar struct {
	api.UnimplementedRegistrationServer
	registry *Registry
}

func (s registrar) Register(ctx context.Context, request *api.RegisterRequest) (*api.Empty, error) {
	err := fmt.Errorf("endpoint %q is not a socket in %s", request.Endpoint, s.registry.options.Dir)
	if filepath.IsLocal(strings.TrimPrefix(request.Endpoint, "/")) {
		err = s.registry.Register(ctx, request.ResourceName, filepath.Join(s.registry.options.Dir, request.Endpoint), "", []string{request.Version})
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Refused a device plugin", "resource", request.ResourceName)
		return nil, err
	}
	return &api.Empty{}, nil
}

// IsExtended reports whether a plugin or an administrator may offer name.
func IsExtended(name v1.ResourceName) bool {
	s := string(name)
	return strings.Contains(s, "/") && !strings.Contains(s, v1.ResourceDefaultNamespacePrefix) &&
		!strings.HasPrefix(s, v1.DefaultResourceRequestsPrefix) &&
		len(validation.IsQualifiedName(v1.DefaultResourceRequestsPrefix+s)) == 0
}

// Register makes the plugin at endpoint the one that serves the resource, once it has listed its
// devices. socket is where the plugin watcher found it, or empty if it registered on kubelet.sock.
func (r *Registry) Register(ctx context.Context, resource, endpoint, socket string, versions []string) error {
	name := v1.ResourceName(resource)
	if !slices.Contains(versions, api.Version) {
		return fmt.Errorf("the plugin speaks %q, and this node only %s", versions, api.Version)
	}
	if !IsExtended(name) {
		return fmt.Errorf("%q is not an extended resource name; use DOMAIN/NAME, with a domain other than kubernetes.io", resource)
	}
	conn, err := r.options.Sockets.Dial(endpoint)
	if err != nil {
		return err
	}
	p := &plugin{DevicePluginClient: api.NewDevicePluginClient(conn), endpoint: endpoint, socket: socket}
	p.options, err = getOptions(ctx, p)
	if err != nil {
		return errors.Join(fmt.Errorf("failed to get device plugin options from %s: %w", endpoint, err), conn.Close())
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return errors.Join(errors.New("the agent is exiting"), conn.Close())
	}
	if _, known := r.inventory[name]; !known && len(r.inventory) >= maxResources {
		return errors.Join(fmt.Errorf("the node has %d resources from device plugins, which is the limit; remove some plugins", maxResources), conn.Close())
	}
	r.makeRoomLocked(name, p)
	r.cancelExpiryLocked(name)
	if list := r.inventory[name]; list.Presence != Present {
		r.setListLocked(name, List{Expected, list.Devices})
	}
	logger := klog.FromContext(ctx).WithValues("resource", name)
	logger.Info("Registered a device plugin", "endpoint", endpoint)
	life, stop := context.WithCancel(klog.NewContext(context.Background(), logger))
	p.stop = stop
	r.plugins[name] = append(r.plugins[name], p)
	r.watchers.Go(func() {
		defer func() { _ = conn.Close() }()
		r.watch(life, name, p)
	})
	return nil
}

// getOptions gives a plugin connectTimeout to take the connection, and any time to answer.
func getOptions(ctx context.Context, p *plugin) (*api.DevicePluginOptions, error) {
	connecting, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	options, err := p.GetDevicePluginOptions(connecting, &api.Empty{}, grpc.WaitForReady(true))
	if status.Code(err) == codes.DeadlineExceeded && ctx.Err() == nil {
		return p.GetDevicePluginOptions(ctx, &api.Empty{}) // Without a connection, this fails at once.
	}
	return options, err
}

// Deregister drops the resource's plugin that was found at socket.
func (r *Registry) Deregister(resource, _, socket string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropLocked(v1.ResourceName(resource), func(p *plugin) bool { return p.socket == socket })
}
