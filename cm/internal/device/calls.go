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
	// maxAnnotationBytes bounds what a plugin may put on a container. The runtime
	// lists the annotations of all containers in one message.
	maxAnnotationBytes = 256 << 10
	// preStartTimeout is the only time limit that the plugin API has. Allocate
	// may reset or program a device, and ends only with its pod.
	preStartTimeout = api.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
)

// ErrNoPlugin means that the resource's plugin cannot be reached at present.
var ErrNoPlugin = errors.New("its device plugin is not running")

// call runs one call to the resource's plugin.
func (r *Registry) call(ctx context.Context, name v1.ResourceName, method string, do func(context.Context, *plugin) error) error {
	r.mu.Lock()
	p := r.servingLocked(name)
	r.mu.Unlock()
	if p == nil {
		return fmt.Errorf("%s: %w", name, ErrNoPlugin)
	}
	err := do(ctx, p)
	if err == nil {
		return nil
	}
	// A call is cancelled from this side when its plugin registers again.
	if code := status.Code(err); code == codes.Unavailable || code == codes.Canceled && ctx.Err() == nil {
		return fmt.Errorf("%s: %w: %w", name, ErrNoPlugin, err)
	}
	return fmt.Errorf("%s: the device plugin's %s failed: %w", name, method, err)
}

// GetPreferredAllocation returns the plugin's choice of size devices; none if it has no opinion.
func (r *Registry) GetPreferredAllocation(ctx context.Context, name v1.ResourceName, available, mustInclude []string, size int) (ids []string, err error) {
	err = r.call(ctx, name, "GetPreferredAllocation", func(ctx context.Context, p *plugin) error {
		if !p.options.GetGetPreferredAllocationAvailable() {
			return nil
		}
		reply, err := p.GetPreferredAllocation(ctx, &api.PreferredAllocationRequest{ContainerRequests: []*api.ContainerPreferredAllocationRequest{
			{AvailableDeviceIDs: available, MustIncludeDeviceIDs: mustInclude, AllocationSize: int32(size)}}})
		if len(reply.GetContainerResponses()) > 0 {
			ids = reply.ContainerResponses[0].GetDeviceIDs()
		}
		return err
	})
	return ids, err
}

// Allocate asks the plugin to make devices ready for one container.
func (r *Registry) Allocate(ctx context.Context, name v1.ResourceName, ids []string) (response *AllocateResponse, err error) {
	err = r.call(ctx, name, "Allocate", func(ctx context.Context, p *plugin) error {
		reply, err := p.Allocate(ctx, &api.AllocateRequest{ContainerRequests: []*api.ContainerAllocateRequest{{DevicesIds: ids}}})
		if err != nil {
			return err
		}
		if len(reply.ContainerResponses) == 0 {
			return errors.New("its reply is empty")
		}
		first := reply.ContainerResponses[0]
		size := 0
		for key, value := range first.Annotations {
			size += len(key) + len(value)
		}
		if size > maxAnnotationBytes {
			return fmt.Errorf("its reply has %d bytes of annotations, and the limit is %d", size, maxAnnotationBytes)
		}
		response = &AllocateResponse{Env: first.Envs, Annotations: first.Annotations, PreStart: p.options.GetPreStartRequired()}
		for _, m := range first.Mounts {
			response.Mounts = append(response.Mounts, Mount{m.HostPath, m.ContainerPath, m.ReadOnly})
		}
		for _, d := range first.Devices {
			response.Nodes = append(response.Nodes, Node{d.HostPath, d.ContainerPath, d.Permissions})
		}
		for _, d := range first.CdiDevices {
			response.CDI = append(response.CDI, d.Name)
		}
		return nil
	})
	return response, err
}

// PreStartContainer makes the call that precedes a container's start, if the plugin
// wants it. While the plugin is away, what it wanted at Allocate decides.
func (r *Registry) PreStartContainer(ctx context.Context, name v1.ResourceName, ids []string, response *AllocateResponse) error {
	wanted := response.PreStart
	err := r.call(ctx, name, "PreStartContainer", func(ctx context.Context, p *plugin) error {
		wanted = p.options.GetPreStartRequired()
		if !wanted {
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, preStartTimeout)
		defer cancel()
		_, err := p.PreStartContainer(ctx, &api.PreStartContainerRequest{DevicesIds: ids})
		return err
	})
	if !wanted {
		return nil
	}
	return err
}

// AddTo adds the response to a container. Where they clash, what the container
// has already wins.
func (a *AllocateResponse) AddTo(config *cri.ContainerConfig) {
	var env []*cri.KeyValue
	for _, key := range slices.Sorted(maps.Keys(a.Env)) {
		env = append(env, &cri.KeyValue{Key: key, Value: []byte(a.Env[key])})
	}
	config.Envs = append(unseen(env, config.Envs, (*cri.KeyValue).GetKey), config.Envs...)
	var mounts []*cri.Mount
	for _, m := range a.Mounts {
		mounts = append(mounts, &cri.Mount{HostPath: m.Host, ContainerPath: m.Container, Readonly: m.ReadOnly})
	}
	config.Mounts = append(config.Mounts, unseen(mounts, config.Mounts, (*cri.Mount).GetContainerPath)...)
	var nodes []*cri.Device
	for _, n := range a.Nodes {
		nodes = append(nodes, &cri.Device{HostPath: n.Host, ContainerPath: n.Container, Permissions: n.Permissions})
	}
	config.Devices = append(config.Devices, unseen(nodes, config.Devices, (*cri.Device).GetContainerPath)...)
	for key, value := range a.Annotations {
		if _, has := config.Annotations[key]; !has {
			config.Annotations[key] = value
		}
	}
	AddCDI(config, a.CDI)
}

// AddCDI gives a container the named CDI devices, each once.
func AddCDI(config *cri.ContainerConfig, names []string) {
	var devices []*cri.CDIDevice
	for _, name := range names {
		devices = append(devices, &cri.CDIDevice{Name: name})
	}
	config.CDIDevices = append(config.CDIDevices, unseen(devices, config.CDIDevices, (*cri.CDIDevice).GetName)...)
}

// unseen returns the candidates whose key is not in present. Of several with one key, it keeps the first.
func unseen[T any](candidates, present []T, key func(T) string) (fresh []T) {
	seen := map[string]bool{}
	for _, item := range present {
		seen[key(item)] = true
	}
	for _, item := range candidates {
		if !seen[key(item)] {
			fresh = append(fresh, item)
			seen[key(item)] = true
		}
	}
	return fresh
}
