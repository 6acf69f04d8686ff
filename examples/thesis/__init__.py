"""Manns' thesis on timing responses in recurrent networks, from tuningfit's public interface."""
