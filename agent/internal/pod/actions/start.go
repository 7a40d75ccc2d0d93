package actions

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/crispec"
	"deckhand/internal/limiter"
	"deckhand/volumemanager"
)

// startContainer creates the container unless the action names an existing
// instance, starts it, and runs its postStart hook.
func (x *execution) startContainer(ctx context.Context) error {
	c, _ := podstate.ContainerNamed(x.Pod, x.Container)
	if x.PostStartOnly {
		return x.resumePostStart(ctx, c)
	}
	about := podstate.EventObject(x.Pod, c.Name)
	callCtx, cancel := x.uncancellableContext()
	defer cancel()
	fail := func(reason string, err error) error {
		if ctx.Err() == nil {
			x.warn("Failed", fmt.Errorf("Error: %w", err)) // Runbooks search for these words.
		}
		return &podstate.WaitError{Reason: reason, Err: err}
	}
	if err := x.Volumes.WaitMounted(ctx, x.Pod, x.OnWait); err != nil {
		return err
	}
	release, err := x.acquireRuntime(ctx, limiter.High)
	if err != nil {
		return err
	}
	defer release()
	x.Logs.Reuse(podstate.LogDir(x.LogsDir, x.Pod))
	id := x.ID
	if id == "" {
		request, err := x.createRequest(ctx, c)
		if err != nil {
			return fail(podstate.CreateContainerConfigError, err)
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		x.result.CalledRuntime = true
		reply, err := x.Runtime.CreateContainer(callCtx, request)
		if err != nil {
			x.removeUnusedMessageFile(request.GetConfig(), err)
			return fail(podstate.CreateContainerError, runtimeMessage(err))
		}
		id = reply.GetContainerId()
		x.Tracker.Track(x.Pod.UID, x.SandboxID, id)
		x.Events.Event(about, v1.EventTypeNormal, "Created", "Created container: "+c.Name)
	}
	if c.HasPostStart() { // The runtime may finish the start after the agent has died.
		awaitWrite(ctx, x.SetPostStartPending(id, true), checkpointTimeout)
	}
	if err := errors.Join(ctx.Err(), x.Resources.ContainerCreated(callCtx, x.Pod.UID, c.Name, id)); err != nil {
		return fail(podstate.RunContainerError, err)
	}
	if err := x.linkLog(x.Pod, c.Name, id, x.Attempt); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot link the container's log for log shippers", "containerName", c.Name)
	}
	x.result.CalledRuntime = true
	if _, err := x.Runtime.StartContainer(callCtx, &api.StartContainerRequest{ContainerId: id}); err != nil {
		return fail(podstate.RunContainerError, runtimeMessage(err))
	}
	release() // A postStart hook may take long, and does not load the runtime.
	x.Resources.ContainerStarted(x.Pod.UID, c.Name, id)
	x.Events.Event(about, v1.EventTypeNormal, "Started", "Started container "+c.Name)
	return x.runPostStart(ctx, c, id)
}

func (x *execution) podIPs() []string {
	return plan.PodIPs(x.Pod, x.Observed.ReadySandbox(), x.Node.IPs)
}

// createRequest builds the container's configuration. It reads Secrets,
// ConfigMaps and Services again, since a restart must see their current values.
func (x *execution) createRequest(ctx context.Context, c podstate.Container) (*api.CreateContainerRequest, error) {
	spec, err := x.sandboxSpec(ctx, x.Observed.ReadySandbox().Attempt)
	if err != nil {
		return nil, err
	}
	if logged, ran := highestAttempt(spec.pod.LogDir, c.Name, nil); ran && x.Observed.Latest(c.Name) == nil {
		x.Attempt = logged + 1 // The same static pod was here before, and its logs must not be overwritten.
	}
	container := crispec.Container{Container: c, Start: x.Action, Image: x.Pulled.image, Handler: spec.handler}
	if c.Target != "" {
		target := x.Observed.Latest(c.Target)
		if target == nil || target.State != podstate.Running {
			return nil, fmt.Errorf("the target container %q is not running", c.Target)
		}
		container.TargetID = target.ID
	}
	container.Env, err = x.environment(ctx, c.Container)
	if err != nil {
		return nil, err
	}
	container.Env.FromDevices, err = x.Resources.DeviceEnvironment(ctx, x.Pod, c.Container)
	if err != nil {
		return nil, err
	}
	container.Mounts, container.Devices, err = x.Volumes.ContainerMounts(ctx, volumemanager.MountRequest{
		Pod: x.Pod, Container: c.Container, Env: container.Env.Lookup, ImageRefs: x.Pulled.volumes,
		RecursiveReadOnly: x.Handlers.Features(spec.handler).GetRecursiveReadOnlyMounts(),
	})
	if err != nil {
		return nil, err
	}
	config, err := x.nodeSpec().Container(spec.pod, container)
	if err != nil {
		return nil, err
	}
	if err := x.Resources.ConfigureContainer(ctx, x.Pod, c.Container, config); err != nil {
		return nil, err
	}
	if err := x.addManagedMounts(c.Container, config); err != nil {
		return nil, err
	}
	for _, mount := range config.GetMounts() {
		if mount.GetImage() == nil {
			mount.UidMappings, mount.GidMappings = spec.pod.IDs, spec.pod.IDs
		}
	}
	return &api.CreateContainerRequest{PodSandboxId: x.SandboxID, Config: config, SandboxConfig: spec.config}, nil
}

func (x *execution) environment(ctx context.Context, c *v1.Container) (*crispec.Env, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	services, err := x.Services.LinkedTo(ctx, x.Pod, x.Origin.Static())
	if err != nil {
		return nil, err
	}
	addressed := *x.Pod
	plan.SetAddresses(&addressed.Status, x.podIPs(), x.Node.IPs)
	return crispec.EnvSources{
		Pod: &addressed, Allocatable: x.Resources.Allocatable(), Services: services,
		Secret: func(name string) (*v1.Secret, error) { return x.Objects.Secret(ctx, x.Pod.UID, x.Pod.Namespace, name) },
		ConfigMap: func(name string) (*v1.ConfigMap, error) {
			return x.Objects.ConfigMap(ctx, x.Pod.UID, x.Pod.Namespace, name)
		},
		File: func(volume, path string) ([]byte, error) {
			dir, err := x.Volumes.Path(x.Pod.UID, volume)
			if err != nil {
				return nil, err
			}
			return readEnvFile(dir, path)
		},
	}.Resolve(c)
}
