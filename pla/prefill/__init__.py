"""The original PLA's prefill: `flashqla` for GDN and `flashkdapro` for KDA."""
