# The built-in profiles. In a layer the first match wins, so refusals come before flags, and each
# allow stands just before the one rule to which it is an exception.
#
# Add patterns that start with ** sparingly: their wildcards multiply the states of the user's.
version: 1

profiles:
  baseline:
    rules:
      # Work handed to one of these would run outside the agent.
      - id: no-container-runtimes
        connect:
          socket:
            - /run/docker.sock
            - /run/docker/**
            - /run/containerd/**
            - /run/cri-dockerd.sock
            - /run/crio/**
            - /run/podman/**
            - /run/buildkit/**
            - /run/k3s/containerd/**
            - /run/k0s/containerd.sock
            - /run/libvirt/**
            - /run/user/*/docker.sock
            - /run/user/*/docker/**
            - /run/user/*/containerd/**
            - /run/user/*/podman/**
            - /run/user/*/buildkit/**
            - /var/run/docker.sock
            - /var/lib/incus/unix.socket*
            - /var/lib/lxd/unix.socket*
            - /var/snap/lxd/common/lxd/unix.socket*
            - /var/snap/microk8s/common/run/containerd.sock
            - ~/.docker/run/*
            - ~/.docker/desktop/*
            - "@/containerd-shim/*"
        action: deny
        reason: A container runtime would run work outside the agent.

      - id: no-service-managers
        connect:
          socket:
            - /run/systemd/private
            - /run/systemd/io.systemd.Manager
            - /run/dbus/system_bus_socket
            - /run/user/*/systemd/private
            - /run/user/*/systemd/io.systemd.Manager
            - /run/user/*/bus
            - /tmp/dbus-*
            - "@/tmp/dbus-*"
        action: deny
        reason: systemd and D-Bus would run work outside the agent.

      - id: no-terminal-multiplexers
        connect:
          socket:
            - /tmp/**/tmux-*/*
            - /var/tmp/tmux-*/*
            - /run/tmux/**
            - /run/user/*/tmux-*/*
            - /run/screen/**
            - /tmp/screens/**
            - /tmp/uscreens/**
            - ~/.screen/**
            - /run/user/*/zellij/**
            - /tmp/zellij-*/**
        action: deny
        reason: A terminal multiplexer that the agent did not start would run work outside it.

      - id: no-systemd-units
        file:
          path:
            - /etc/systemd/**
            - /run/systemd/system*/**
            - /run/systemd/user/**
            - /run/systemd/user-*generators/**
            - /run/systemd/generator*/**
            - /run/systemd/transient/**
            - /run/user/*/systemd/**
            - /lib/systemd/**
            - /usr/lib/systemd/**
            - /usr/local/lib/systemd/**
            - ~/.config/systemd/**
            - ~/.local/share/systemd/**
          access: write
        action: deny
        reason: A unit would run work outside the agent.

      - id: no-cron
        file:
          path: [/etc/cron*/**, /etc/anacrontab, /var/spool/cron/**, /var/spool/at/**]
          access: write
        action: deny
        reason: A scheduled job would run outside the agent.

      - id: no-authorized-keys
        file: {path: [~/.ssh/authorized_keys*, /etc/ssh/authorized_keys*/**], access: write}
        action: deny
        reason: A new key would admit a login outside the agent.

      - id: no-kernel-helpers
        file:
          path:
            - /proc/sys/kernel/core_pattern
            - /proc/sys/kernel/modprobe
            - /proc/sys/kernel/hotplug
            - /proc/sys/kernel/poweroff_cmd
            - /proc/sys/fs/binfmt_misc/**
            - /sys/kernel/uevent_helper
            - /sys/fs/cgroup/**/release_agent
            - /etc/ld.so.preload
          access: write
        action: deny
        reason: This setting names code that would run outside the agent.

      # Credentials. Only a compiled program can be excepted: a script's caller is its interpreter.
      - id: no-cloud-credentials
        file:
          path:
            - ~/.aws/credentials
            - ~/.aws/*/cache/**
            - ~/.config/gcloud/*credentials*/**
            - ~/.config/gcloud/access_tokens.db*
            - ~/.azure/accessTokens.json
            - ~/.azure/msal_token_cache.*
            - ~/.azure/service_principal_entries.*
            - ~/.oci/*.pem
            - ~/.oci/sessions/**
            - ~/.aliyun/config.json
            - ~/.config/doctl/config.yaml
            - ~/.config/hcloud/cli.toml
        except_program:
          - /usr/local/aws-cli/v2/*/dist/aws
          - /snap/aws-cli/*/aws/dist/aws
          - /usr/bin/terraform
          - /usr/bin/tofu
          - /usr/bin/hcloud
          - /usr/local/bin/terraform
          - /usr/local/bin/tofu
          - /usr/local/bin/hcloud
          - /usr/local/bin/doctl
          - /usr/local/bin/aliyun
          - /usr/local/bin/eksctl
        action: deny
        reason: Cloud credentials are for the cloud's own client.

      - id: no-cluster-credentials
        file:
          path:
            - ~/.kube/config*
            - ~/.kube/*.yaml
            - ~/.kube/*.yml
            - ~/.kube/*.conf
            - /etc/kubernetes/**
            - /etc/rancher/k3s/k3s.yaml
            - /etc/rancher/rke2/rke2.yaml
            - /var/lib/rancher/*/server/cred/**
            - /var/lib/rancher/*/server/tls/**
            - /var/lib/rancher/*/server/token
            - /var/lib/kubelet/pki/**
            - /var/lib/kubelet/kubeconfig
            - /var/lib/kubelet/pods/*/volumes/kubernetes.io~projected/**/token
            - /run/secrets/*/serviceaccount/**/token
            - /var/run/secrets/*/serviceaccount/**/token
        except_program:
          - /usr/bin/kubectl
          - /usr/bin/helm
          - /usr/bin/oc
          - /usr/local/bin/kubectl
          - /usr/local/bin/helm
          - /usr/local/bin/oc
          - /usr/local/bin/k3s
          - /var/lib/rancher/k3s/data/*/bin/k3s
          - /snap/kubectl/*/kubectl
          - /snap/helm/*/helm
        action: deny
        reason: Cluster credentials are for the cluster's own client.

      - id: no-registry-credentials
        file:
          path:
            - ~/.docker/config.json
            - ~/.dockercfg
            - ~/.config/containers/auth.json
            - ~/.config/helm/registry/config.json
            - /run/containers/*/auth.json
            - /run/user/*/containers/auth.json
        except_program:
          - /usr/bin/docker
          - /usr/bin/podman
          - /usr/bin/buildah
          - /usr/bin/skopeo
          - /usr/bin/helm
          - /usr/libexec/docker/cli-plugins/*
          - /usr/local/bin/docker
          - /usr/local/bin/helm
          - /usr/local/bin/crane
        action: deny
        reason: Registry credentials are for the registry's own client.

      - id: no-password-hashes
        file: {path: [/etc/shadow, /etc/shadow-, /etc/gshadow, /etc/gshadow-]}
        except_program:
          - /usr/bin/sudo
          - /usr/bin/su
          - /usr/bin/chage
          - /usr/bin/chfn
          - /usr/bin/gpasswd
          - /usr/bin/systemd-sysusers
          - /sbin/unix_chkpwd
          - /usr/sbin/unix_chkpwd
          - /usr/sbin/useradd
          - /usr/sbin/usermod
          - /usr/sbin/groupadd
        action: deny
        reason: Password hashes are not for agents.

      - id: no-assembly-keys
        file: {path: ~/.aasm/identity/*/**}
        action: deny
        reason: With an Agent Assembly identity key, one agent could pose as another.

      - id: no-atbash-keys
        file: {path: ~/.config/atbash/*key*}
        action: deny
        reason: With an ATBASH key, one agent could pose as another.

      - id: ssh-settings
        file: {path: [~/.ssh/config, ~/.ssh/config.d/**, ~/.ssh/rc], access: write}
        action: flag
        reason: SSH settings can name a command that later runs outside the agent.

      # A private key may have any name, so everything else in ~/.ssh counts as one.
      - id: ssh-public-files
        file:
          path:
            - ~/.ssh/**/*.pub
            - ~/.ssh/config
            - ~/.ssh/config.d/**
            - ~/.ssh/known_hosts*
            - ~/.ssh/authorized_keys*
            - ~/.ssh/allowed_signers
        action: allow

      - id: no-ssh-keys
        file: {path: [~/.ssh/*/**, /etc/ssh/ssh_host_*_key]}
        except_program:
          - /usr/bin/ssh
          - /usr/bin/ssh-add
          - /usr/bin/ssh-agent
          - /usr/bin/ssh-keygen
          - /usr/lib/openssh/ssh-keysign
          - /usr/libexec/openssh/ssh-keysign
        action: deny
        reason: SSH private keys are for ssh itself.

      - id: shell-start-up
        file:
          path:
            - ~/.profile
            - ~/.bashrc
            - ~/.bash_profile
            - ~/.bash_login
            - ~/.bash_logout
            - ~/.bash_aliases
            - ~/.zshenv
            - ~/.zprofile
            - ~/.zshrc
            - ~/.zlogin
            - ~/.config/fish/config.fish
            - ~/.config/fish/conf.d/*
            - /etc/profile
            - /etc/profile.d/*
            - /etc/bash.bashrc
            - /etc/bashrc
            - /etc/zsh/*
            - /etc/environment
          access: write
        action: flag
        reason: A shell's start-up file later runs outside the agent.

      - id: git-hook-samples
        file: {path: "**/.git/hooks/*.sample", access: write}
        action: allow

      - id: git-hooks
        file: {path: "**/.git/hooks/*", access: write}
        action: flag
        reason: A git hook later runs outside the agent.

  # For agents that nobody registered, which are traced and refused nothing.
  baseline-observe: {mode: observe, extends: baseline}

  # For agents that register through the relay. Their SDK keeps a key for each agent that they run.
  baseline-sdk: {extends: baseline, without: no-assembly-keys}
