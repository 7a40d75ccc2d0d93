package device

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	// allocateTimeout is long because a plugin may reset or program a device.
	allocateTimeout = 2 * time.Minute
	preStartTimeout = api.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
)

// ErrNoPlugin means that the resource's plugin cannot be reached at present.
var ErrNoPlugin = errors.New("its device plugin is not running")

// call runs one call to the resource's plugin.
func (r *Registry) call(ctx context.Context, name v1.ResourceName, method string, timeout time.Duration, do func(context.Context, *plugin) error) error {
	r.mu.Lock()
	p, present := r.plugins[name], r.inventory[name].Presence == Present
	r.mu.Unlock()
	if !present {
		return fmt.Errorf("%s: %w", name, ErrNoPlugin)
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := do(limited, p)
	if err == nil {
		return nil
	}
	// A call is cancelled from this side when a newer plugin takes over.
	if code := status.Code(err); code == codes.Unavailable || code == codes.Canceled && ctx.Err() == nil {
		return fmt.Errorf("%s: %w: %w", name, ErrNoPlugin, err)
	}
	return fmt.Errorf("%s: the device plugin's %s failed: %w", name, method, err)
}

// Prefer returns the plugin's choice of size devices; none if it has no opinion.
func (r *Registry) Prefer(ctx context.Context, name v1.ResourceName, available, must []string, size int) (ids []string, err error) {
	err = r.call(ctx, name, "GetPreferredAllocation", allocateTimeout, func(ctx context.Context, p *plugin) error {
		if !p.options.GetGetPreferredAllocationAvailable() {
			return nil
		}
		reply, err := p.GetPreferredAllocation(ctx, &api.PreferredAllocationRequest{ContainerRequests: []*api.ContainerPreferredAllocationRequest{
			{AvailableDeviceIDs: available, MustIncludeDeviceIDs: must, AllocationSize: int32(size)}}})
		if len(reply.GetContainerResponses()) > 0 {
			ids = reply.ContainerResponses[0].GetDeviceIDs()
		}
		return err
	})
	return ids, err
}

// Allocate asks the plugin to make devices ready for one container.
func (r *Registry) Allocate(ctx context.Context, name v1.ResourceName, ids []string) (answer *Answer, err error) {
	err = r.call(ctx, name, "Allocate", allocateTimeout, func(ctx context.Context, p *plugin) error {
		reply, err := p.Allocate(ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
		if err != nil {
			return err
		}
		if len(reply.ContainerResponses) == 0 {
			return errors.New("its reply is empty")
		}
		said := reply.ContainerResponses[0]
		answer = &Answer{Env: said.Envs, Annotations: said.Annotations, PreStart: p.options.GetPreStartRequired()}
		for _, m := range said.Mounts {
			answer.Mounts = append(answer.Mounts, Mount{m.HostPath, m.ContainerPath, m.ReadOnly})
		}
		for _, d := range said.Devices {
			answer.Nodes = append(answer.Nodes, Node{d.HostPath, d.ContainerPath, d.Permissions})
		}
		for _, d := range said.CdiDevices {
			answer.CDI = append(answer.CDI, d.Name)
		}
		return nil
	})
	return answer, err
}

// PreStart makes the call that precedes a container's start, if the plugin
// wants it. While the plugin is away, what it wanted at Allocate decides.
func (r *Registry) PreStart(ctx context.Context, name v1.ResourceName, ids []string, answer *Answer) error {
	wanted := answer.PreStart
	err := r.call(ctx, name, "PreStartContainer", preStartTimeout, func(ctx context.Context, p *plugin) error {
		if wanted = p.options.GetPreStartRequired(); !wanted {
			return nil
		}
		_, err := p.PreStartContainer(ctx, &api.PreStartContainerRequest{DevicesIds: ids})
		return err
	})
	if !wanted {
		return nil
	}
	return err
}

// AddTo adds the answer to a container. Where they clash, what the container
// has already wins.
func (a *Answer) AddTo(config *cri.ContainerConfig) {
	var env []*cri.KeyValue
	for _, key := range slices.Sorted(maps.Keys(a.Env)) {
		if !slices.ContainsFunc(config.Envs, func(kv *cri.KeyValue) bool { return kv.Key == key }) {
			env = append(env, &cri.KeyValue{Key: key, Value: []byte(a.Env[key])})
		}
	}
	config.Envs = append(env, config.Envs...)
	for _, m := range a.Mounts {
		if !slices.ContainsFunc(config.Mounts, func(has *cri.Mount) bool { return has.ContainerPath == m.Container }) {
			config.Mounts = append(config.Mounts, &cri.Mount{HostPath: m.Host, ContainerPath: m.Container, Readonly: m.ReadOnly})
		}
	}
	for _, n := range a.Nodes {
		if !slices.ContainsFunc(config.Devices, func(has *cri.Device) bool { return has.ContainerPath == n.Container }) {
			config.Devices = append(config.Devices, &cri.Device{HostPath: n.Host, ContainerPath: n.Container, Permissions: n.Permissions})
		}
	}
	for key, value := range a.Annotations {
		if _, has := config.Annotations[key]; !has {
			config.Annotations[key] = value
		}
	}
	AddCDI(config, a.CDI)
}

// AddCDI gives a container the named CDI devices, each once.
func AddCDI(config *cri.ContainerConfig, names []string) {
	for _, name := range names {
		if !slices.ContainsFunc(config.CDIDevices, func(has *cri.CDIDevice) bool { return has.Name == name }) {
			config.CDIDevices = append(config.CDIDevices, &cri.CDIDevice{Name: name})
		}
	}
}
