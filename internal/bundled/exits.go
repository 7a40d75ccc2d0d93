package bundled

import (
	"path/filepath"

	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/log"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"

	"deckhand/internal/exitcodes"
)

// registerExitCodes adds a plugin that restores exit codes. Its type and its requirement make it
// run after containerd has dealt with the shims that it finds, and before the CRI service starts.
func registerExitCodes() {
	registry.Register(&plugin.Registration{
		Type: plugins.ServicePlugin, ID: "deckhand-exit-codes", Requires: []plugin.Type{plugins.RuntimePluginV2},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			root, state := filepath.Dir(ic.Properties[plugins.PropertyRootDir]), filepath.Dir(ic.Properties[plugins.PropertyStateDir])
			if err := exitcodes.Restore(root, state); err != nil { // The CRI service would not start after a plugin's failure.
				log.G(ic.Context).WithError(err).Error("Cannot restore the exit codes of containers")
			}
			return struct{}{}, nil
		},
	})
}

// restoreBundleExits keeps the exit codes of containers under the shim of release
// 0.1.0. It comes last before containerd starts, since a later exit is missed.
func (r *Runtime) restoreBundleExits() {
	if err := exitcodes.RestoreFromBundles(filepath.Join(r.StateDir, "containerd"), filepath.Join(r.RunDir, "containerd")); err != nil {
		log.L.WithError(err).Error("Cannot restore the exit codes of containers from their bundles")
	}
}
